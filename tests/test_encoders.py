"""The shipped encoders."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchbandit as tb


def contexts(*shape):
    return tb.Noise.seeded(0, torch.float32).normal(shape)


def test_mlp_is_seeded_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    first, again, other = (tb.MLP(3, seed=seed).eval()(contexts(5, 3)) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_mlp_gives_kept_inputs_bounded_features_and_a_constant():
    mlp, x = tb.MLP(3, 4, (8, 8), seed=0), 1000 * contexts(5, 3)
    features = mlp(x)
    assert features.shape == (5, mlp.dim) == (5, 8)
    assert_close(torch.pdist(features[:, :3]), 0.3 * torch.pdist(x))
    assert (features[:, 3:-1].norm(dim=1) < 1.001).all() and (features[:, -1] == 1).all()
    assert tb.MLP(500).dim == 36
    with pytest.raises(ValueError, match="context must have shape"):
        mlp(contexts(5, 4))


@pytest.mark.parametrize("training", [False, True])
def test_per_replica_equals_separate_modules_and_keeps_their_statistics_apart(training):
    def build(seed):
        return nn.Sequential(nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(4, 3))

    encoder, x = tb.PerReplica(build, (2, 2), seed=0).train(training), contexts(5, 2, 2, 1, 3)
    start = {name: value.clone() for name, value in encoder.stacked.state_dict().items()}
    agent = tb.Agent(tb.MomentFilter(2, 3, batch_shape=(2, 2)), encoder=encoder, context_shape=(1, 3))
    features = agent.encode(x).flatten(1, 2).float()
    for replica in range(4):
        alone = build(0).train(training)
        alone.load_state_dict({name: value[replica] for name, value in start.items()})
        assert_close(features[:, replica], alone(x.flatten(1, 2)[:, replica]), atol=1e-4, rtol=1e-4)
        assert_close(encoder.stacked[1].running_mean[replica], alone[1].running_mean)
    assert len(start["0.weight"].unique(dim=0)) == 4


def test_an_encoder_that_returns_more_than_a_tensor_is_refused():
    with pytest.raises(TypeError, match="must return one tensor, got tuple"):
        tb.Agent(tb.MomentFilter(2, 3), encoder=nn.GRU(2, 3)).select(contexts(2))


def test_an_encoder_for_other_replicas_is_refused():
    encoder = tb.PerReplica(lambda seed: nn.Linear(2, 3), (2,), seed=0)
    with pytest.raises(ValueError, match="batch_shape"):
        tb.OnlineLearner(tb.Agent(tb.MomentFilter(2, 3, batch_shape=(4,)), encoder=encoder))
