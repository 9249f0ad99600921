"""The deep-kernel agent. Few features and steps keep these quick."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchbandit as tb
from torchbandit.learning import nystrom, windows


def normal(*shape, seed=0):
    return tb.Noise.seeded(seed, torch.float32).normal(shape)


def new_agent(num_arms=2, dim=2, **settings):
    return tb.neural_agent(num_arms, dim, **{"features": 64, "seed": 0, **settings})


def new_learner(agent, **settings):
    return tb.OnlineLearner(agent, **{"steps": 2, "window": 64, "seed": 0, **settings})


def teach(agent, learner, *log, times=1, **keywords):
    agent.update(*log, **keywords)
    learner.observe(*log, **keywords)
    for _ in range(times):
        learner.learn()


def play(rollout, learner, rounds, at_most=1000):
    regrets = []
    while rounds:
        learner.observe(result := rollout(min(rounds, learner.rounds_until_due(), at_most)))
        if not learner.rounds_until_due():
            learner.learn()
        regrets.append(result.regret)
        rounds -= len(result.regret)
    return torch.cat(regrets)


def table(agent, contexts, labels):
    return tb.Rollout(agent, tb.envs.TableBandit(contexts, labels, batch_shape=agent.batch_shape), keep_contexts=True)


def expected(agent, context):
    return agent.filter.posterior(agent.features(context)).mean


@pytest.mark.parametrize("distinct", [1, 7, 20])
def test_the_features_give_the_kernel_where_there_are_enough_landmarks(distinct):
    points, amplitudes = normal(2, distinct, 3).repeat(1, 5, 1), torch.tensor([[1.0, 0.5], [2.0, 0.1]])
    torch.manual_seed(0)
    chosen, whitening, _ = nystrom.choose_landmarks(points, torch.ones(points.shape[:2]), amplitudes, 100)
    features = nystrom.kernel(points, points[torch.arange(2).unsqueeze(1), chosen], amplitudes) @ whitening.mT
    for x, (matern, linear), own in zip(points.numpy(), amplitudes.tolist(), features, strict=True):
        distance = math.sqrt(3) * np.linalg.norm(x[:, None] - x, axis=-1)
        kernel = matern**2 * (1 + distance) * np.exp(-distance) + linear**2 * x @ x.T
        assert_close(own @ own.T, torch.from_numpy(kernel), atol=3e-3, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("kind", "likelihood"), [(tb.MomentFilter, tb.Normal(torch.tensor([0.3, 2.0]))), (tb.LaplaceFilter, tb.Logistic())]
)
def test_a_windows_likelihood_and_gradient_are_the_filters(kind, likelihood):
    drift = tb.RandomWalk(torch.tensor([0.01, 0.5]), learnable=True)
    belief = kind(3, 16, likelihood=likelihood, dynamics=drift, prior_variance=0.7, batch_shape=(2,))
    features, dt = (normal(12, 2, 16) / 4).double().requires_grad_(), (3 * normal(12, 2, seed=1)).abs().double()
    action, reward = (normal(12, 2, seed=2) * 9).long() % 3, (normal(12, 2, seed=3) > 0).double()
    reward[4, 1] = torch.nan
    window = windows.Window(action, action, reward, 1 + dt.cumsum(0) - dt)
    found = windows.log_probs(belief, torch.einsum("sbd,tbd->bst", features, features), window)
    reference, wanted = belief(features, action, reward, dt), (features, drift.log_variance)
    assert_close(found, reference, atol=1e-3, rtol=1e-3)
    assert_close(*(torch.autograd.grad(x.sum(), wanted) for x in (found, reference)), atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("model", [{}, {"filter": tb.LaplaceFilter, "likelihood": tb.Logistic()}])
def test_it_learns_a_nonlinear_rule_in_every_parameter(model):
    agent, x = new_agent(**model), normal(150, 2)
    action, right = (normal(150, seed=1) > 0).long(), x.prod(1) > 0
    before = copy.deepcopy(dict(agent.named_parameters()))
    teach(agent, new_learner(agent, window=32), x[:100], action[:100], (action == right)[:100].float())
    assert (expected(agent, x[100:]).argmax(-1) == right[100:]).float().mean() > 0.8
    still = {name for name, x in agent.named_parameters() if torch.equal(x, before[name])}
    assert still == ({"encoder.level"} if model else set())


def test_the_noise_the_drift_and_the_relevant_column_are_found():
    """The first replica is noisy and still. The second is quiet, and wanders."""
    agent, x = new_agent(1, batch_shape=(2,), features=32), normal(160, 2, 2)
    others = torch.stack([0.7 * normal(160, seed=1), 0.15 * normal(160, seed=2).cumsum(0)], 1)
    log = x, torch.zeros(160, 2, dtype=torch.int64), 1.5 * (2 * x[..., 0]).sin() + others
    teach(agent, new_learner(agent, steps=100, window=160), *log)
    noise, drift = agent.filter.likelihood.variance, agent.filter.dynamics.variance
    assert 0.3 < noise[0] < 0.7 and noise[1] < 0.15 and drift[1] > 10 * drift[0]
    assert (agent.encoder.log_relevances[..., 0] > agent.encoder.log_relevances[..., 1] + 0.5).all()


def test_the_units_of_rewards_and_of_time_do_not_matter():
    x, action, found = normal(40, 2), torch.arange(40) % 2, []
    for scale, shift, dt in (1.0, 0.0, 1.0), (1e-3, 0.1, 3600.0):
        agent = new_agent(3, dtype=torch.float64, network=lambda _: nn.Identity())
        teach(agent, new_learner(agent), x, action, scale * x.prod(1).double() + shift, dt)
        posterior = agent.filter.posterior(agent.features(normal(5, 2, seed=1)))
        found.append(((posterior.mean - shift) / scale, posterior.stddev / scale))
    assert_close(*found, atol=0.01, rtol=0.01)


def test_the_network_counts_only_if_it_predicts_new_rounds():
    x, shares = normal(200, 12), []
    for columns in [0, 1], [2, 3]:
        picker = nn.Linear(12, 2, bias=False).requires_grad_(False)
        picker.weight.copy_(torch.eye(12)[columns])
        agent = new_agent(1, 12, network=lambda _, picker=picker: picker)
        teach(agent, new_learner(agent), x, torch.zeros(200, dtype=torch.int64), x[:, :2].prod(1).sign())
        shares.append(float(agent.encoder.share))
    assert shares == pytest.approx([0.8, 0])


def test_rounds_that_left_the_buffer_are_still_known():
    """Only the first rounds are about the left half, where the reward is 1."""
    agent, x = new_agent(1), normal(288, 2) / 2 + torch.tensor([2.0, 0.0])
    x[:32, 0] -= 4
    learner = new_learner(agent, buffer_size=32, interval=32)
    for part in x.split(32):
        reward = (part[:, 0] < 0) + 0.3 * part[:, 1]
        teach(agent, learner, part, torch.zeros(32, dtype=torch.int64), reward)
    left = agent.filter.posterior(agent.features(torch.tensor([-2.0, 0.0])))
    assert abs(left.mean - 1) < 0.1 and left.stddev < 0.1


def test_an_unplayed_arm_expects_the_others_level_however_old_the_belief():
    agent = new_agent(features=16)
    learner = new_learner(agent, buffer_size=16)
    for seed in range(3):
        teach(agent, learner, x := normal(20, 2, seed=seed), torch.zeros(20, dtype=torch.int64), 100 + x[:, 0])
    assert_close(expected(agent, x)[:, 1], torch.full((20,), 100.0), atol=1, rtol=0)


def test_only_the_replica_whose_rewards_jump_starts_again():
    agent, x = new_agent(1, batch_shape=(2,)), normal(364, 2, 2)
    action, reward = torch.zeros(364, 2, dtype=torch.int64), x[..., 0].tanh() + 0.1 * normal(364, 2, seed=1)
    reward[330:, 1] *= -1
    learner = new_learner(agent)
    teach(agent, learner, x[:300], action[:300], reward[:300])
    assert learner.rounds_until_due() == 64
    teach(agent, learner, x[300:], action[300:], reward[300:])
    assert_close(expected(agent, torch.tensor([[1.0, 0.0]] * 2)), torch.tensor([[0.76], [-0.76]]), atol=0.15, rtol=0)
    assert abs(learner.jumped - 330) <= 3


def test_the_network_sees_the_context_and_each_arm_together():
    """An arm pays by how near its feature is to the context, which no sum of products of the two can rank."""
    agent, seen = new_agent(3, 1, arm_dim=1, network=lambda _: nn.Linear(2, 3), batch_shape=(2,)), []
    x, arms, action = normal(130, 2, 1), normal(130, 2, 3, 1, seed=1), torch.arange(260).view(130, 2) % 3
    means = -(arms[..., 0] - x).abs()
    reward = means.gather(-1, action.unsqueeze(-1)).squeeze(-1)
    learner = new_learner(agent, buffer_size=48)
    for rows in slice(50), slice(50, 100):
        teach(agent, learner, x[rows], action[rows], reward[rows], arm_features=arms[rows])
    agent.encoder.networks.register_forward_hook(lambda module, given, output: seen.append(given[0]))
    chosen = agent.select(x[100:], arm_features=arms[100:])
    assert (chosen == means[100:].argmax(-1)).float().mean() > 0.75
    assert_close(seen[0].view(3, 30, 2, 2)[1], torch.cat([x[100:], arms[100:, :, 1]], -1))
    with pytest.raises(ValueError, match="arm_features must be given"):
        agent.select(x[0])


def test_a_recurrent_network_on_tokens_trains_for_each_replica():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.reader = nn.Embedding(5, 3), nn.LSTM(3, 4, batch_first=True)

        def forward(self, tokens):
            return self.reader(self.words(tokens))[0][:, -1]

    agent = new_agent(dim=None, context_shape=(3,), network=lambda _: Reader(), batch_shape=(2,))
    tokens, before = (normal(20, 3) * 9).long() % 5, agent.encoder.networks.stacked.reader.weight_hh_l0.clone()
    play(table(agent, tokens, tokens[:, 0] % 2), new_learner(agent, weight_decay=0.0), 20)
    assert (agent.encoder.networks.stacked.reader.weight_hh_l0 != before).flatten(1).any(1).all()


def test_it_resumes_with_all_that_it_knew():
    def build(seed):
        agent = new_agent(batch_shape=(2,), features=16, seed=seed)
        return nn.ModuleList([table(agent, x, x.prod(1) > 0), new_learner(agent, buffer_size=16, steps=1, seed=seed)])

    x = normal(45, 2)
    first, second = build(0), build(1)
    play(*first, 28)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(play(*first, 16), play(*second, 16, at_most=3))
    assert_close(second.state_dict(), first.state_dict(), atol=0, rtol=0)


def test_it_trains_offline_and_under_autocast():
    agent, x, action = new_agent(features=32), normal(100, 2), torch.arange(100) % 2
    log = x, action, (action == (x.prod(1) > 0)).float()
    training = tb.train_offline(agent, *log, max_epochs=3, window=64, precision="bf16-mixed", seed=0)
    assert min(training.validation_loss) < training.validation_loss[0] - 0.1
    with torch.autocast("cpu"):
        assert (expected(agent, x).argmax(-1) == (x.prod(1) > 0)).float().mean() > 0.85


def test_bad_arguments_are_named():
    for kind, message, call in [
        (ValueError, "give dim", lambda: tb.neural_agent(2)),
        (ValueError, "give only one", lambda: tb.neural_agent(2, 3, context_shape=(4,))),
        (TypeError, "function from a seed", lambda: tb.neural_agent(2, 3, network=nn.Linear(3, 3))),
        (MemoryError, "1,000,000 arms", lambda: tb.neural_agent(10**6, 3)),
        (TypeError, "one tensor", lambda: new_agent(network=lambda _: nn.GRU(2, 2)).select([0.0, 0.0])),
        (ValueError, r"\[N, k\]", lambda: new_agent(network=lambda _: nn.Flatten(0)).select([0.0, 0.0])),
        (ValueError, "built with arm_dim", lambda: new_agent().select([0.0, 0.0], arm_features=torch.eye(2))),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_leave_one_out_is_the_kalman_filters_prediction_from_the_other_rounds():
    features, rewards = (tb.Noise.seeded(seed).normal((6, 3)) for seed in (0, 1))
    found = windows.leave_one_out((features @ features.T + 0.2 * torch.eye(6).double())[None], rewards[None])[0]
    for row in range(6):
        belief, others = tb.MomentFilter(3, 3, likelihood=tb.Normal(0.2), dynamics=tb.Static()), torch.arange(6) != row
        for arm in range(3):
            belief.update(features[others], torch.full((5,), arm), rewards[others, arm])
        assert_close(found[row], belief.mean @ features[row])
