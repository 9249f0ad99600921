"""One row, many rows, threads, compiled graphs and agents of a user's own all give what the agent itself would."""

import copy
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import SOME_CASES, build
from samples import assert_equal
from serving.shop import ARMS, ROW, Counting, later, play, serve, visits
from torch.testing import assert_close

import torchbandit as tb
from torchbandit.serving import requests


def by_hand(agent, encoding, timed, count):
    """Make the calls of `play` on the bare agent."""
    choices = []
    for n, (row, reward) in enumerate(visits(0, count)):
        context = encoding.encode(row)
        agent.advance(2.0 * (timed and n > 0 and n % 2 == 0))
        chances, action = agent.probabilities(context, samples=requests._SAMPLES), agent.select(context)
        agent.update(context, action, torch.nan if reward is None else reward, dt=0.0 if timed else 1.0)
        choices.append((ARMS[action], pytest.approx(chances[action].item())))
    return choices


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize(
    "case", [*SOME_CASES, ("particle", "logistic", "reverting"), ("particle", "probit", "unknown")], ids="-".join
)
def test_a_request_is_the_agents_own_calls(case, timed, monkeypatch):
    monkeypatch.setattr(requests, "_SAMPLES", 64)
    agent = tb.Agent(build(case, batch_shape=()), tb.EpsilonGreedy(0.5) if case[0] == "particle" else None, seed=0)
    live = serve(copy.deepcopy(agent), timed)
    assert play(live, 0, 8) == by_hand(agent, live.encoding, timed, 8)
    assert_close(live.agent.state_dict(), agent.state_dict())


@pytest.mark.compiler
@pytest.mark.filterwarnings("error::UserWarning")
def test_compiled_requests_are_the_eager_ones(monkeypatch):
    eager, whole, inner = (serve(tb.Agent(tb.AdaptiveFilter(3, 2), seed=0)) for _ in range(3))
    for live in eager, whole, inner:
        play(live, 0, 2)
    whole.compile()
    inner.agent.compile()
    assert_equal(whole.agent.state_dict(), eager.agent.state_dict())

    def requests_of(live):
        choices = play(live, 2, 12)
        with pytest.raises(ValueError, match="reward must be 0 or 1"):
            live.update(ROW, "hat", 2, time=later(99))
        live.remove_arms(["hat"])
        return [*choices, live.select(ROW), live.select(ROW, ["hat", "sock"]), *play(live, 12, 16)]

    expected = [(arm, pytest.approx(propensity)) for arm, propensity in requests_of(eager)]
    monkeypatch.setattr(tb.Agent, "posterior_at", None)  # Neither may run it again.
    for live in whole, inner:
        assert requests_of(live) == expected and live._requests._run.enabled
        assert_close(live.agent.state_dict(), eager.agent.state_dict())


@pytest.fixture
def impatient_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("impatient_threads")
@pytest.mark.parametrize("many", [False, True])
def test_a_choice_and_its_propensity_come_from_one_belief(many):
    live = serve(tb.Agent(tb.MomentFilter(3, 2, likelihood=tb.Normal(), dynamics=tb.RandomWalk(9.0)), tb.BayesUCB()))

    def worker(first):
        propensities = []
        for n in range(first, 240, 4):
            choice = live.select([ROW], time=later(n))[0] if many else live.select(ROW, time=later(n))
            live.update(*(([x] if many else x) for x in (ROW, choice.arm, -100.0 * n)), time=later(n))
            propensities.append(choice.propensity)
        return propensities

    with ThreadPoolExecutor(4) as pool:  # Each reward puts another arm in the lead, which alone has a chance.
        assert min(map(min, pool.map(worker, range(4)))) > 0
    assert live.agent.counts.sum() == 240 and live.agent.filter.state.clock == 240


def test_an_agent_of_your_own_is_served_one_row_at_a_time(tmp_path):
    live = serve(Counting(3))
    live.update([ROW] * 4, ["hat", "hat", "sock", "sock"], [1, 1, None, 0], time=[later(n) for n in (1, 5, 3, 2)])
    assert live.probabilities(ROW) == pytest.approx({"hat": 0.6, "scarf": 0.2, "sock": 0.2})
    live.remove_arms(["scarf"])
    counts = Counter((arm, round(chance, 6)) for arm, chance in live.select([ROW] * 400, time=later(7)))
    assert counts.keys() == {("hat", 0.75), ("sock", 0.25)} and 270 < counts["hat", 0.75] < 330
    assert live.agent.elapsed == 7
    live.save(tmp_path / "agent.pt")
    assert tb.load_agent(tmp_path / "agent.pt", Counting(3)).arms == ["hat", "sock"]
    live.add_arms(["scarf"])
    assert live.arms == ARMS
    with pytest.raises(TypeError, match="Counting are fixed: it has no add_arms"):
        live.add_arms(["glove"])
    with pytest.raises(TypeError, match="BaseAgent must define probabilities"):
        serve(tb.BaseAgent(3))


def test_a_subclass_is_honoured():
    class Last(tb.Agent):
        def select(self, context, mask=None):
            return mask.nonzero()[-1, 0]

        def update(self, context, action, reward, dt=1.0):
            super().update(context, action, 1 - reward, dt)

    live = serve(Last(tb.MomentFilter(3, 2)))
    assert live.select(ROW) == ("sock", 1.0) and live.select([ROW], ["hat", "scarf"]) == [("scarf", 1.0)]
    live.update(ROW, "hat", 1)
    assert live.agent.filter.mean[0, 1] < 0


def test_a_new_agent_can_be_put_inside():
    live = serve(tb.Agent(tb.MomentFilter(3, 2)))
    live.agent = tb.Agent(tb.MomentFilter(3, 2), tb.Uniform())
    assert live.select(ROW).propensity == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match="takes 5 features, but the encoding gives 2"):
        live.agent = tb.Agent(tb.MomentFilter(3, 5))
    live.agent.add_arms(1)
    with pytest.raises(ValueError, match="use the LiveAgent's add_arms"):
        live.select(ROW)


def test_a_service_loads_no_table_library(tmp_path):
    serve(tb.Agent(tb.AdaptiveFilter(3, 2))).save(tmp_path / "checkpoint.pt")
    program = """
import sys
import torchbandit as tb
live, row = tb.load_agent(sys.argv[1]), {"age": "31", "when": "2024-05-02 09:30"}
live.update([row], [live.select(row).arm], [1])
assert not {"pandas", "duckdb", "lightning", "pyro"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
