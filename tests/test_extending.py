"""The classes that docs/extending.md writes are right, and compile once."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from samples import FILTERS, assert_equal, double, random_log
from torch.testing import assert_close

import torchbandit as tb


@pytest.fixture(scope="module")
def page():
    text, names = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize("kind", FILTERS)
def test_every_filter_learns_a_rate_from_the_likelihoods_own_draws(page, kind):
    counts = page.Poisson().sample(torch.full((60, 4), 6.0).log(), tb.Noise.seeded(0))
    belief = FILTERS[kind](1, 1, likelihood=page.Poisson(), batch_shape=(4,))
    belief.update(torch.ones(60, 4, 1), torch.zeros(60, 4, dtype=torch.int64), counts)
    assert belief.posterior(torch.ones(4, 1)).mean.mean().item() == pytest.approx(6, abs=0.5)
    with pytest.raises(ValueError, match="reward must be a count"):
        belief.update(torch.ones(4, 1), [0] * 4, [1.5] * 4)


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
def test_all_four_run_compiled_from_one_graph(page):
    from torchbandit.compiling import inductor

    with patch.object(inductor, "build", wraps=inductor.build) as build:
        results = [tb.simulate(*page.players(seed), rounds, compile=True) for seed, rounds in [(1, 7), (0, 300)]]
    assert build.call_count == 1
    assert_equal(results[1].action[:100], page.result.action)
    assert_close(results[1].log_prob[:100], page.result.log_prob, rtol=1e-5, atol=1e-5)
    assert results[1].reward_ratio[-1].mean() > 0.8  # Uniform play gets about 0.55.
