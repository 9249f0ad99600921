"""The classes that docs/extending.md writes are right, and compile once."""

import re
from unittest.mock import patch

import pytest
import torch
from samples import FILTERS, assert_equal, double, manual_page, random_log
from torch.testing import assert_close

import torchbandit as tb


@pytest.fixture(scope="module")
def page():
    return manual_page("extending.md")


def test_the_filter_is_short_and_with_one_feature_is_the_moment_filter(page):
    assert page.blocks[0].count("\n") < 40 and not re.search(r"\._(?!replace)", page.blocks[0])
    ours, full = (kind(3, 1, dynamics=tb.RandomWalk(0.1)) for kind in (page.DiagonalFilter, tb.MomentFilter))
    log = random_log(full, 30, missing=0.2)
    assert_close((ours.update(*log), ours.mean, ours.covariance), (full.update(*log), full.mean, full.covariance))


@pytest.mark.parametrize("policy", [tb.ThompsonSampling, tb.BayesUCB])
def test_the_filter_takes_new_arms_and_shared_weights(page, policy):
    for options in {}, {"arm_features": torch.eye(3)}:
        agent = tb.Agent(page.DiagonalFilter(2, 1, arm_dim=3 * len(options)), policy(), seed=0)
        agent.add_arms()
        agent.update(torch.ones(90, 1), [0, 1, 2] * 30, [0, 0, 1] * 30, **options)
        assert agent.probabilities([1.0], samples=200, **options)[2] > 0.95


@pytest.mark.parametrize("kind", FILTERS)
def test_every_filter_learns_a_rate_from_the_likelihoods_own_draws(page, kind):
    waits = page.Wait().sample(torch.full((60, 4), 6.0).log(), tb.Noise.seeded(0))
    belief = FILTERS[kind](1, 1, likelihood=page.Wait(), batch_shape=(4,))
    belief.update(torch.ones(60, 4, 1), torch.zeros(60, 4, dtype=torch.int64), waits)
    assert belief.posterior(torch.ones(4, 1)).mean.mean().item() == pytest.approx(6, abs=1)
    with pytest.raises(ValueError, match="reward must be at least 0"):
        belief.update(torch.ones(4, 1), [0] * 4, [-1.5] * 4)


def test_the_dynamics_give_the_same_in_chunks_and_a_round_at_a_time(page):
    whole, stepped = (tb.MomentFilter(2, 2, dynamics=page.BusySeason(0.1, 8.0)) for _ in range(2))
    log = random_log(whole, 20)
    assert_close(whole.update(*log), torch.stack([stepped.update(*row) for row in zip(*log, strict=True)]))
    whole.reset()
    whole.advance(16)
    assert_close(whole.covariance[0].diagonal(), double([2.6, 2.6]))


def test_the_policy_gets_probabilities_by_sampling(page):
    chances = tb.Agent(page.belief, page.Boltzmann(3.0), seed=0).probabilities([1.0])
    assert_close(chances, (page.belief.posterior([1.0]).estimate / 3).softmax(-1), rtol=0, atol=0.003)


@pytest.mark.compiler
def test_several_run_compiled_from_one_graph(page):
    from torchbandit.compiling import inductor

    with patch.object(inductor, "build", wraps=inductor.build) as build:
        results = [tb.simulate(*page.players(seed), rounds, compile=True) for seed, rounds in [(1, 7), (0, 300)]]
    assert build.call_count == 1
    assert_equal(results[1].action[:100], page.result.action)
    assert_close(results[1].log_prob[:100], page.result.log_prob, rtol=1e-5, atol=1e-5)
    assert results[1].reward_ratio[-1].mean() > 0.7  # Uniform play gets about 0.55.


def test_a_subclass_may_annotate_with_names_that_only_a_type_checker_imports(tmp_path):
    class Scaled(tb.ThompsonSampling):
        def __init__(self, scale: OnlyForTypeCheckers = 0.5):  # noqa: F821
            super().__init__(scale)

    agents, env = {"a": tb.Agent(tb.MomentFilter(2, 2), Scaled())}, tb.envs.DriftingBandit(2, 2)
    assert len(tb.compare(agents, env, 3, out=tmp_path, progress=False).curves["a"]["cumulative_regret"]) == 3
