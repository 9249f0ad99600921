"""What each policy chooses, and the probabilities that it reports."""

import math

import pytest
import torch
from samples import FILTERS, assert_equal, double, normal, trained
from scipy import stats
from torch.testing import assert_close

import torchbandit as tb

POLICIES = {
    "thompson": tb.ThompsonSampling(),
    "optimistic": tb.ThompsonSampling(0.6, floor=0.8, warmup=3, epsilon=0.1),
    "bayes-ucb": tb.BayesUCB(0.84),
    "tail": tb.BayesUCB(tail=tb.PowerSchedule(1, 1)),
    "ucb1": tb.UCB1(),
    "epsilon": tb.EpsilonGreedy(0.3),
    "uniform": tb.Uniform(),
}
ONE, MASK = double([1.0]), torch.tensor([True, False, True, True])


def agent_with(policy, means, deviations, likelihood=None, **kwargs):
    """Return an agent whose arms' activations at the context `ONE` are these Gaussians."""
    prior = {"prior_mean": double(means)[:, None], "prior_covariance": double(deviations)[:, None, None] ** 2}
    belief = tb.LaplaceFilter(len(means), 1, likelihood=likelihood or tb.Normal(), **prior, **kwargs)
    return tb.Agent(belief, policy, seed=0)


def frequencies(agent, context, mask=None, requests=200_000):
    actions = agent.select(context.expand(requests, *context.shape), mask)
    return torch.nn.functional.one_hot(actions, agent.filter.num_arms).double().mean(0)


def wait(agent, actions):
    """Count these plays, and learn nothing from them."""
    agent.update(torch.ones(len(actions), 1), actions, [math.nan] * len(actions))


@pytest.mark.parametrize("scale", [0.5, 1.0, 3.0])
def test_thompson_sampling_plays_an_arm_as_often_as_it_is_best(scale):
    agent = agent_with(tb.ThompsonSampling(scale), [0.0, 1.0], [2.0, 0.5], tb.Logistic())
    expected = stats.norm.cdf(1 / (scale * math.hypot(2.0, 0.5)))
    assert frequencies(agent, ONE)[1].item() == pytest.approx(expected, abs=0.004)
    assert agent.probabilities(ONE)[1].item() == pytest.approx(expected, abs=0.001)


def test_optimistic_sampling_never_scores_an_arm_below_its_mean():
    agent = agent_with(tb.ThompsonSampling(optimistic=True), [1.0, 0.0], [5.0, 1e-6])
    assert frequencies(agent, ONE, requests=1000)[0] == 1


def test_arms_stay_apart_where_the_link_rounds_to_one():
    for policy in tb.ThompsonSampling(), tb.BayesUCB(0.84):
        assert frequencies(agent_with(policy, [50.0, 70.0], [1.0, 1.0], tb.Logistic()), ONE, requests=100)[1] == 1


@pytest.mark.parametrize(("quantile", "arm"), [(0.2, 0), (0.84, 0), (0.85, 1)])
def test_bayes_ucb_plays_the_highest_quantile(quantile, arm):
    assert agent_with(tb.BayesUCB(quantile), [1.0, 0.0], [1.0, 2.0]).select(ONE) == arm  # They cross at Φ(1) = 0.841.


def test_the_papers_tail_starts_at_the_median_and_rises_with_the_round():
    agent, chosen = agent_with(POLICIES["tail"], [0.9, 1.0, 0.0], [0.1, 1.0, 2.0]), []
    for _ in range(8):
        chosen.append(int(agent.select(ONE)))
        wait(agent, [0])
    assert chosen == [1] * 6 + [2] * 2  # 1 - 1/t passes Φ(1) at t = 7.


def test_ucb1_tries_each_arm_and_then_adds_auers_bonus():
    bonuses = [math.sqrt(2 * math.log(11) / plays) for plays in (2, 8)]
    for margin, arm in (-0.01, 0), (0.01, 1):
        agent = agent_with(tb.UCB1(), [0.0, bonuses[0] - bonuses[1] + margin], [1.0, 1.0])
        wait(agent, [1] * 8)
        assert agent.select(ONE) == 0
        wait(agent, [0] * 2)
        assert agent.select(ONE) == arm


def test_epsilon_greedy_explores_among_the_available_arms():
    agent = agent_with(tb.EpsilonGreedy(0.3), [0.0, 2.0, 1.0, 0.0], [1.0] * 4)
    assert_close(agent.probabilities(ONE, MASK), double([0.1, 0, 0.8, 0.1]))


def test_a_floor_lies_that_many_deviations_up():
    agent = agent_with(tb.ThompsonSampling(0.0, floor=0.8), [1.0, 0.0, 0.0], [0.0001, 1.5, 1.7])
    assert agent.probabilities(ONE).tolist() == pytest.approx([0, 0, 1], abs=1e-9)  # 1.008, 0.980 and 1.043
    belief = tb.MomentFilter(1, 1, likelihood=tb.Softmax(3, [0, 1, 5]), prior_variance=1e-4)
    posterior = belief.posterior(ONE)
    assert (posterior.upper(torch.tensor(2.0)) - posterior.estimate).item() == pytest.approx(
        2 * posterior.stddev.item(), rel=0.02
    )


def test_the_default_policy_has_a_floor_under_its_propensities():
    agent = agent_with(None, [0.0, 0.0, 50.0, 0.0], [1.0] * 4)
    assert_close(agent.probabilities(ONE, MASK), double([0.001, 0, 0.998, 0.001]))
    assert_close(frequencies(agent, ONE, MASK), agent.probabilities(ONE, MASK), rtol=0, atol=3e-4)


@pytest.mark.parametrize("built_with", [0.0, 0.1])
def test_propensities_stay_true_when_epsilon_is_overwritten(built_with):
    agent = agent_with(tb.ThompsonSampling(epsilon=built_with), [0.0, 9.0], [0.1, 0.1])
    agent.policy.epsilon.fill_(0.5)
    assert_close(agent.probabilities(ONE), frequencies(agent, ONE), rtol=0, atol=0.004)


def test_an_arm_is_halfway_from_plain_sampling_after_its_warmup():
    agent = agent_with(tb.ThompsonSampling(0.5, floor=1.0, warmup=4), [0.0, 0.4], [1.0, 1e-9])
    assert agent.probabilities(ONE)[0].item() == pytest.approx(stats.norm.sf(0.4), abs=0.001)
    wait(agent, [0] * 2)
    assert agent.probabilities(ONE)[0].item() == pytest.approx(stats.norm.sf(0.4 / (5 / 6)), abs=0.001)
    wait(agent, [0] * 2)
    assert agent.probabilities(ONE)[0].item() == pytest.approx(1)  # Its floor has reached 0.5.


@pytest.mark.parametrize("policy", POLICIES)
def test_ties_are_broken_at_random(policy):
    agent = tb.Agent(tb.LaplaceFilter(4, 1), POLICIES[policy], seed=0)
    assert_close(frequencies(agent, 0 * ONE, MASK, 20_000), MASK.double() / 3, rtol=0, atol=0.012)
    assert_close(agent.probabilities(0 * ONE, MASK), MASK.double() / 3)
    assert len({int(agent.select(0 * ONE)) for _ in range(40)}) == 4


def test_each_replica_may_have_its_own_policy_setting():
    agent = agent_with(tb.EpsilonGreedy([0.0, 0.5, 1.0]), [0.0, 1.0], [1.0, 1.0], batch_shape=(3,))
    assert_close(
        frequencies(agent, ONE.expand(3, 1), requests=20_000)[:, 0], double([0, 0.25, 0.5]), rtol=0, atol=0.012
    )
    agent = agent_with(tb.BayesUCB([0.5, 0.9, 0.6]), [1.0, 0.0], [1.0, 2.0], batch_shape=(3,))
    assert agent.select(ONE.expand(3, 1)).tolist() == [0, 1, 0]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", [*FILTERS, "softmax"])
def test_probabilities_match_the_frequencies_of_decisions(kind, policy):
    belief = tb.MomentFilter(4, 2, likelihood=tb.Softmax(3)) if kind == "softmax" else FILTERS[kind](4, 2)
    agent, context = tb.Agent(trained(belief, 12), POLICIES[policy], seed=0), normal(2, seed=5)
    # Every request reads all the particles, unless the policy only draws one.
    reads_points = kind in ("particle", "softmax") and policy not in ("thompson", "optimistic", "uniform")
    requests = 200_000 if not reads_points else 10_000 if policy in ("epsilon", "ucb1") else 100
    for mask in [MASK] if reads_points else [None, MASK]:
        before = agent.state_dict()
        chances = agent.probabilities(context, mask)
        assert_equal(agent.state_dict(), before)
        found = frequencies(agent, context, mask, requests)
        assert chances.sum().item() == pytest.approx(1)
        assert_close(chances, found, rtol=0, atol=0.015 if reads_points else 0.005)
        assert (chances[found > 0] > 0).all()
    assert chances[1] == found[1] == 0


def test_probabilities_hold_for_arms_of_very_different_widths():
    agent = agent_with(tb.ThompsonSampling(), [0.3, 0.3001, -40.0, 0.0, -9.0], [1e-4, 1e-3, 100.0, 1.0, 0.1])
    chances = agent.probabilities(ONE)
    assert_close(chances, frequencies(agent, ONE), rtol=0, atol=0.004)
    assert chances[-1] > 0


@pytest.mark.parametrize("policy", ["thompson", "epsilon", "bayes-ucb"])
def test_many_requests_get_the_probabilities_of_one_at_a_time(policy):
    agent = tb.Agent(trained(tb.LaplaceFilter(4, 2, batch_shape=(3,))), POLICIES[policy], seed=0)
    contexts, masks = normal(700, 3, 2), (normal(700, 3, 4) > 0) | (torch.arange(4) == 2)
    together = agent.probabilities(contexts, masks)
    for row in 0, 699:
        assert_close(together[row], agent.probabilities(contexts[row], masks[row]))
    assert masks.gather(-1, agent.select(contexts, masks).unsqueeze(-1)).all()


def test_top_k_ranks_the_available_arms_without_repeats():
    agent = agent_with(tb.BayesUCB(0.5), [0.0, 3.0, 2.0, 1.0], [1.0] * 4)
    assert agent.select(ONE, top_k=3).tolist() == [1, 2, 3]
    assert agent.select(ONE, MASK, top_k=3).tolist() == [2, 3, 0]


@pytest.mark.parametrize("policy", POLICIES)
def test_the_first_of_top_k_is_the_ordinary_choice(policy):
    agent = tb.Agent(trained(tb.LaplaceFilter(4, 2)), POLICIES[policy], seed=0)
    context = normal(2, seed=5)
    ranked = agent.select(context.expand(20_000, 2), MASK, top_k=3)
    assert (ranked.sort().values == torch.tensor([0, 2, 3])).all()
    assert_close(
        ranked[:, 0].bincount(minlength=4).double() / 20_000, agent.probabilities(context, MASK), rtol=0, atol=0.013
    )


def test_moment_ucb_adds_deviations_to_the_mean_for_each_replica():
    agent = agent_with(tb.MomentUCB(double([0.9, 1.1])), [1.0, 0.0], [1.0, 2.0], batch_shape=(2,))
    assert agent.select(ONE.expand(2, 1)).tolist() == [0, 1]
