"""A taped call gives the bits of a plain one, and whatever can't be taped is left alone."""

import copy

import pytest
import torch
from cases import CASES, build, make_log, players
from samples import assert_equal

import torchbandit as tb
from torchbandit.compiling import runner
from torchbandit.compiling.tape import Tape

POLICIES = [None, tb.BayesUCB(tail=tb.PowerSchedule(1, 1)), tb.UCB1(), tb.MomentUCB(), tb.EpsilonGreedy(0.5)]


def plain_and_taped(function, monkeypatch):
    results = []
    for calls in 10**9, 1:
        monkeypatch.setattr(runner, "_CALLS_BEFORE_TAPING", calls)
        results.append(function())
    return results


@pytest.mark.parametrize("number", range(0, len(CASES), 5), ids=lambda number: "-".join(CASES[number]))
def test_rollouts_requests_and_logs(number, monkeypatch):
    def play():
        agent, env = players(CASES[number])
        agent.policy = copy.deepcopy(POLICIES[number // 5 % 5]) or agent.policy
        single = tb.Agent(build(CASES[number], batch_shape=(), dtype=torch.float32), seed=0)
        log = make_log(single.filter, rounds=9)[:3]
        served = [(single.select(row[0]), single.update(*row)) for row in list(zip(*log, strict=True))[:4]]
        return tb.simulate(agent, env, 5, compile=False), served, single.update(*log), agent.state_dict()

    assert_equal(*plain_and_taped(play, monkeypatch))


def test_a_tape_is_used_and_follows_a_new_setting(monkeypatch):
    def play():
        agent = tb.Agent(tb.MomentFilter(2, 1, dynamics=tb.RandomWalk(0.1)), seed=0)
        for variance in 0.1, 0.1, 0.5, 0.5:
            agent.filter.dynamics.variance.data = torch.tensor(variance, dtype=torch.float64)
            for _ in range(2):
                agent.update([1.0], 0, 1.0)
        tapes.extend(bound.replay.calls for bound in agent._run._bound.get(id(agent), {}).values())
        return agent.filter.covariance

    tapes = []
    assert_equal(*plain_and_taped(play, monkeypatch))
    assert len(tapes) == 1 and tapes[0]


@pytest.mark.parametrize(
    "read",
    [lambda x: x[0] * int(x[0]), lambda x: x[x[0].long() % 3], lambda x: x[0] + 1 if x[0] > 2 else x[0] - 1],
    ids=["a number", "an index", "a branch"],
)
def test_a_run_that_reads_a_value_is_not_repeated(read):
    taped, plain = torch.arange(3.0), torch.arange(3.0)
    tape = Tape(lambda: [read(taped.add_(1)).clone()])
    assert_equal([tape(1)[0].clone() for _ in range(4)], [read(plain.add_(1)).clone() for _ in range(4)])


def test_scratch_space_starts_afresh_and_a_users_python_always_runs():
    x = torch.ones(2)
    assert Tape(lambda: [torch.zeros(2).add_(x)])(3)[0].tolist() == [1, 1]
    calls = []
    env = tb.envs.DriftingBandit(2, 1, contexts=lambda noise, shape: calls.append(0) or torch.ones(shape))
    tb.simulate(tb.Agent(tb.MomentFilter(2, 1)), env, 60, compile=False)
    assert len(calls) > 60


def warmed_up(monkeypatch):
    """Return an agent with replicas whose calls take the shortcut, and a round for it."""
    monkeypatch.setattr(runner, "_CALLS_BEFORE_TAPING", 1)
    agent = tb.Agent(tb.MomentFilter(3, 2, batch_shape=(2,)), seed=0)
    context, reward = torch.tensor([[1.0, 2.0], [-1.0, 0.5]]), torch.tensor([0.0, 1.0])
    agent.update(context, action := agent.select(context), reward)
    assert len(agent._run._shortcuts) == 2
    return agent, {"context": context, "action": action, "reward": reward}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("context", [[1.0, torch.nan], [0.0, 0.0]]),
        ("context", [[1.0, -1e16], [0.0, 0.0]]),
        ("context", [[1.0, 1.0]]),
        ("action", [0, 3]),
        ("action", [-1, 0]),
        ("action", [0.0, 1.0]),
        ("action", [True, False]),
        ("reward", [0.5, 1.0]),
        ("reward", [torch.inf, 1.0]),
        ("reward", [1.0]),
    ],
)
def test_repeated_calls_with_replicas_still_refuse_bad_input(name, value, monkeypatch):
    agent, good = warmed_up(monkeypatch)
    before = agent.state_dict()
    with pytest.raises((TypeError, ValueError), match=name):
        agent.update(**good | {name: torch.tensor(value)})
    assert_equal(agent.state_dict(), before)


def test_repeated_calls_with_replicas_take_every_form_of_input(monkeypatch):
    agent, good = warmed_up(monkeypatch)
    reference, (context, action, reward) = copy.deepcopy(agent), good.values()
    forms = [
        (context.T, action.flip(0), reward),
        (context.bfloat16(), action.int(), reward.bool()),
        (context.tolist(), action.numpy(), torch.tensor([torch.nan, 0.0])),
        (context.clone().requires_grad_(), action, reward.double()),
    ]
    found = [(agent.select(row[0]), agent.update(*row)) for row in forms]
    monkeypatch.setattr(runner, "_CALLS_BEFORE_TAPING", 10**9)
    assert_equal(found, [(reference.select(row[0]), reference.update(*row)) for row in forms])
    assert_equal(agent.state_dict(), reference.state_dict())
