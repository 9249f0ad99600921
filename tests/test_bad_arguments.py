"""A mistake raises an error that names the argument, and leaves the state as it was."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from samples import FILTERS, assert_equal, random_log

import torchbandit as tb

ERRORS = ValueError, TypeError
EYE = torch.eye(2)
BAD_ROUNDS = {
    "context": [math.nan, math.inf, -math.inf, 1e200],
    "action": [3, -1],
    "reward": [2.0, -1.0, 0.5, math.inf],
    "dt": [-1.0, math.nan, math.inf],
}


def busy_agent(kind="laplace", **kwargs):
    agent = tb.Agent(FILTERS[kind](3, 2, **kwargs), seed=0)
    agent.update(*random_log(agent.filter, 2))
    return agent


def assert_refused(agent, name, call, *args, **kwargs):
    before = agent.state_dict()
    with pytest.raises(ERRORS, match=name):
        call(*args, **kwargs)
    assert_equal(agent.state_dict(), before)


def good_rounds(agent, rounds):
    log = random_log(agent.filter, rounds or 1)
    given = dict(zip(BAD_ROUNDS, (*log, torch.ones_like(log[2])), strict=True))
    return given if rounds else {name: value[0] for name, value in given.items()}


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize(("batch", "rounds"), [((), None), ((4,), None), ((), 40), ((4,), 9)])
@pytest.mark.parametrize("name", BAD_ROUNDS)
def test_one_bad_value_anywhere_in_the_rounds(kind, batch, rounds, name):
    agent = busy_agent(kind, batch_shape=batch)
    for value in BAD_ROUNDS[name]:
        given = good_rounds(agent, rounds)
        given[name].view(-1)[-1] = value
        for call in agent.update, agent.filter.update, agent.filter, agent.filter.scan:
            assert_refused(agent, name, call, **given)
        if name == "context":
            for call in agent.select, agent.probabilities, agent.filter.posterior:
                assert_refused(agent, name, call, given[name])


@pytest.mark.parametrize("rounds", [None, 4, 9])
@pytest.mark.parametrize("name", BAD_ROUNDS)
def test_nothing_broadcasts_silently(rounds, name):
    agent = busy_agent(batch_shape=(4,))
    given = good_rounds(agent, rounds)
    for wrong in given[name].unsqueeze(-1), given[name][..., :1], given[name][None, None], "text", None:
        assert_refused(agent, name, agent.update, **given | {name: wrong})


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("action", lambda agent: agent.update([1.0, 0.0], 1.0, 1)),
        ("action", lambda agent: agent.update([1.0, 0.0], True, 1)),
        ("context", lambda agent: agent.select(torch.ones(2) * 1j)),
        ("context", lambda agent: agent.select([[1.0, 0.0], [1.0]])),
        ("mask", lambda agent: agent.select([1.0, 0.0], [False] * 3)),
        ("mask", lambda agent: agent.probabilities([1.0, 0.0], [False] * 3)),
        ("mask", lambda agent: agent.select(EYE, [[True] * 3, [False] * 3])),
        ("mask", lambda agent: agent.select([1.0, 0.0], [True] * 2)),
        ("mask", lambda agent: agent.select([1.0, 0.0], [0, 1, 2])),
        ("mask", lambda agent: agent.select([1.0, 0.0], [True, False, False], top_k=2)),
        ("top_k", lambda agent: agent.select([1.0, 0.0], top_k=0)),
        ("top_k", lambda agent: agent.select([1.0, 0.0], top_k=4)),
        ("samples", lambda agent: agent.probabilities([1.0, 0.0], samples=0)),
        ("arm_features", lambda agent: agent.select([1.0, 0.0], arm_features=torch.ones(3, 1))),
        ("dt", lambda agent: agent.advance(-1)),
        ("dt", lambda agent: agent.advance([1, 2])),
        ("count", lambda agent: agent.add_arms(0)),
        ("arms", lambda agent: agent.remove_arms([0, 3])),
        ("arms", lambda agent: agent.remove_arms(-1)),
        ("arms", lambda agent: agent.remove_arms([0, 1, 2])),
        ("state", lambda agent: agent.filter.scan([1.0, 0.0], 0, 1, state=tb.LaplaceFilter(4, 2).state)),
        ("p must", lambda agent: agent.filter.posterior([1.0, 0.0]).quantile(1.5)),
        ("num_arms", lambda agent: tb.simulate(agent, tb.envs.DriftingBandit(4, 2), 5)),
        ("context", lambda agent: tb.simulate(agent, tb.envs.DriftingBandit(3, 5), 5)),
        ("batch_shape", lambda agent: tb.simulate(agent, tb.envs.DriftingBandit(3, 2, batch_shape=(2,)), 5)),
        ("reward", lambda agent: tb.simulate(agent, tb.envs.DriftingBandit(3, 2, likelihood=tb.Normal()), 5)),
        ("categories", lambda agent: tb.simulate(agent, tb.envs.DriftingBandit(3, 2, likelihood=tb.Softmax(3)), 5)),
        ("rounds", lambda agent: tb.simulate(agent, tb.envs.DriftingBandit(3, 2), -1)),
        ("rounds", lambda agent: tb.simulate(agent, tb.envs.TableBandit(EYE, [0, 2]), 3)),
        ("delay", lambda agent: tb.simulate(agent, tb.envs.DriftingBandit(3, 2), 5, delay=-1)),
    ],
)
def test_bad_calls(name, call):
    agent = busy_agent()
    assert_refused(agent, name, call, agent)


@pytest.mark.parametrize(("likelihood", "reward"), [(tb.Softmax(3), 3), (tb.Softmax(3), 1.5), (tb.Normal(), math.inf)])
def test_rewards_outside_other_likelihoods(likelihood, reward):
    agent = busy_agent(likelihood=likelihood)
    assert_refused(agent, "reward", agent.update, [1.0, 0.0], 0, reward)


@pytest.mark.parametrize("dynamics", [tb.LinearDynamics(EYE, EYE), tb.Discount(tb.PowerSchedule(1, 1))], ids=type)
def test_a_fractional_gap_is_refused_where_it_has_no_meaning(dynamics):
    agent = busy_agent(dynamics=dynamics)
    assert_refused(agent, "dt", agent.update, [1.0, 0.0], 0, 1, dt=0.5)
    assert_refused(agent, "dt", agent.advance, 1.5)


laplace, bandit = partial(tb.LaplaceFilter, 3, 2), partial(tb.envs.DriftingBandit, 3, 2)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("num_arms", lambda: tb.LaplaceFilter(0, 2)),
        ("dim", lambda: tb.LaplaceFilter(3, 2.0)),
        ("batch_shape", lambda: laplace(batch_shape=4)),
        ("batch_shape", lambda: laplace(batch_shape=(0,))),
        ("dtype", lambda: laplace(dtype=torch.float16)),
        ("dtype", lambda: laplace().half()),
        ("solver", lambda: laplace(solver="ekf")),
        ("dynamics", lambda: laplace(dynamics=0.01)),
        ("likelihood", lambda: laplace(likelihood=tb.Logistic)),
        ("prior_mean", lambda: laplace(prior_mean=[1.0, 2.0, 3.0])),
        ("prior_mean", lambda: laplace(prior_mean=math.nan)),
        ("prior_mean", lambda: laplace(prior_mean=[1.0, 2.0], batch_shape=(2,))),
        ("prior_variance", lambda: laplace(prior_variance=[1.0, 2.0])),
        ("prior_covariance", lambda: laplace(prior_covariance=[[1, 2], [2, 1]])),
        ("prior_covariance", lambda: laplace(prior_covariance=[[1, 0.5], [0, 1]])),
        ("prior_covariance", lambda: laplace(prior_covariance=torch.eye(3))),
        ("variance", lambda: laplace(dynamics=tb.RandomWalk([0.1, 0.2]), batch_shape=(3,))),
        ("transition", lambda: laplace(dynamics=tb.LinearDynamics(torch.ones(2, 2, 2), EYE))),
        ("UnknownLinearDynamics", lambda: laplace(dynamics=tb.UnknownLinearDynamics())),
        ("Discount", lambda: tb.ParticleFilter(3, 2, dynamics=tb.Discount(0.1))),
        ("dynamics", lambda: tb.AdaptiveFilter(3, 2, dynamics=tb.Static())),
        ("drift_rates", lambda: tb.AdaptiveFilter(3, 2, drift_rates=[-1.0])),
        ("memory", lambda: tb.AdaptiveFilter(3, 2, memory=0)),
        ("variance", lambda: tb.RandomWalk(-0.1)),
        ("variance", lambda: tb.RandomWalk("9e-4")),
        ("variance", lambda: tb.RandomWalk(0.0, learnable=True)),
        ("timescale", lambda: tb.MeanReverting(0)),
        ("rate", lambda: tb.Discount(-0.1)),
        ("covariance", lambda: tb.LinearDynamics(EYE, -EYE)),
        ("covariance", lambda: tb.LinearDynamics(EYE, torch.diag(torch.tensor([1e4, -1e-3])))),
        ("covariance", lambda: tb.LinearDynamics(EYE, torch.stack([1e4 * EYE, -1e-3 * EYE]))),
        ("covariance", lambda: tb.LinearDynamics(EYE, torch.ones(2, 3))),
        ("transition", lambda: tb.LinearDynamics(EYE * math.nan, EYE)),
        ("eta", lambda: tb.PowerSchedule(-1, 1)),
        ("gamma", lambda: tb.ExponentialSchedule(1, 0)),
        ("variance", lambda: tb.Normal(0)),
        ("num_categories", lambda: tb.Softmax(1)),
        ("values", lambda: tb.Softmax(3, [0, 1])),
        ("scale", lambda: tb.ThompsonSampling(-1)),
        ("quantile", lambda: tb.BayesUCB(1.0)),
        ("tail", lambda: tb.BayesUCB(0.9, tail=tb.PowerSchedule(1, 1))),
        ("epsilon", lambda: tb.EpsilonGreedy(1.1)),
        ("epsilon", lambda: tb.Agent(laplace(), tb.EpsilonGreedy([0.1, 0.2]))),
        ("policy", lambda: tb.Agent(laplace(), "thompson")),
        ("context_shape", lambda: tb.Agent(laplace(), context_shape=(4, 4))),
        ("Discount", lambda: bandit(dynamics=tb.Discount(0.1))),
        ("UnknownLinearDynamics", lambda: bandit(dynamics=tb.UnknownLinearDynamics())),
        ("start", lambda: bandit(start=[1.0, 2.0, 3.0])),
        ("contexts", lambda: bandit(contexts=[1.0, 2.0, 3.0])),
        ("interval", lambda: tb.envs.SwitchingBandit(3, 2, interval=0)),
        ("labels", lambda: tb.envs.TableBandit(EYE, [0, -1])),
        ("labels", lambda: tb.envs.TableBandit(EYE, [-1, -1])),
        ("labels", lambda: tb.envs.TableBandit(EYE, [])),
        ("labels", lambda: tb.envs.TableBandit(EYE, ["a", "b"])),
        ("labels", lambda: tb.envs.TableBandit(EYE, [0, 1, 2])),
        ("contexts", lambda: tb.envs.TableBandit(EYE / 0, [0, 1])),
    ],
)
def test_bad_settings(name, build):
    with pytest.raises(ERRORS, match=name):
        build()


def test_a_singular_noise_covariance_built_in_float32_is_accepted():
    direction = torch.tensor([[0.3], [70.0], [-1e-3], [0.0]])
    covariance = direction @ direction.T
    assert torch.allclose(tb.LinearDynamics(torch.eye(4), covariance).covariance.float(), covariance, rtol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: laplace(batch_shape=(10**13,)),
        lambda: tb.ParticleFilter(3, 2, num_particles=10**14),
        lambda: bandit(batch_shape=(10**14,)),
        lambda: tb.simulate(busy_agent(), bandit(), 10**14, compile=False),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_with_an_estimate(call):
    with pytest.raises(MemoryError, match=r"would need about [\d,.]+ GB"):
        call()


@pytest.mark.parametrize(
    "other",
    [
        partial(tb.LaplaceFilter, 3, 5),
        partial(tb.AdaptiveFilter, 4, 2),
        partial(tb.LaplaceFilter, 4, 2, dynamics=tb.RandomWalk(1.0)),
    ],
)
def test_the_state_of_another_kind_of_agent_is_refused(other):
    agent = busy_agent()
    with pytest.raises(RuntimeError, match="filter"):
        agent.load_state_dict(tb.Agent(other()).state_dict())


def test_value_checks_can_be_turned_off_but_shape_checks_cannot():
    belief = laplace(validate_args=False)
    assert belief.posterior([math.nan, 0.0]).mean.isnan().all()
    with pytest.raises(ValueError, match="context"):
        belief.posterior([1.0])


def test_lists_arrays_and_other_dtypes_are_accepted_alike():
    expected = laplace().update(EYE.double(), torch.tensor([2, 0]), torch.tensor([1.0, 0.0]))
    for given in [
        ([[1, 0], [0, 1]], [2, 0], [True, False]),
        (np.eye(2, dtype=np.float32), np.array([2, 0], np.uint8), np.array([1, 0])),
        (np.eye(2)[::-1, ::-1], np.array([0, 2])[::-1], np.broadcast_to([1.0, 0.0], (2,))),
        (EYE.bfloat16(), torch.tensor([2, 0], dtype=torch.int32), torch.tensor([True, False])),
    ]:
        assert_equal(laplace().update(*given), expected)
