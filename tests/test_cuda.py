"""A GPU against the CPU, through each interface."""

import copy
from contextlib import contextmanager
from functools import partial

import pandas as pd
import pytest
import torch
from cases import SOME_CASES, make_log, players
from running import curves, run, write_config
from samples import random_log
from torch.testing import assert_close

import torchbandit as tb
from torchbandit import baselines

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:running (eagerly|with no CUDA graph)")]
GPU = "cuda"
CASES = [*SOME_CASES, ("moment", "softmax", "walk"), ("particle", "softmax", "unknown")]
every_case = pytest.mark.parametrize("case", CASES, ids="-".join)
eager_and_compiled = pytest.mark.parametrize("compile", [False, True], ids=["eager", "graph"])
assert_near = partial(assert_close, rtol=1e-4, atol=1e-5, check_device=False, equal_nan=True)


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_gpu(*things):
    return [copy.deepcopy(each).to(GPU) for each in things]


@eager_and_compiled
@every_case
def test_a_rollout_plays_the_cpus_game_without_waiting(case, compile):
    expected = tb.simulate(*players(case), 20, compile=False)
    rollout = tb.Rollout(*on_gpu(*players(case)), compile=compile)
    first = rollout(2)
    with never_waiting():
        rest = rollout(18)
    assert_near(torch.cat([first.action, rest.action]), expected.action)
    assert_near(torch.cat([first.log_prob, rest.log_prob]), expected.log_prob)


@eager_and_compiled
@pytest.mark.parametrize("kind", [tb.LaplaceFilter, tb.AdaptiveFilter])
def test_wide_features_are_played_in_the_cpus_blocks(kind, compile):
    pair = tb.Agent(kind(3, 70, batch_shape=(2,)), seed=0), tb.envs.DriftingBandit(3, 70, batch_shape=(2,), seed=0)
    found, expected = tb.simulate(*on_gpu(*pair), 80, compile), tb.simulate(*pair, 80, False)
    assert_near((found.action, found.log_prob), (expected.action, expected.log_prob))


@pytest.mark.parametrize(
    ("case", "compile"), [*((x, False) for x in CASES), (CASES[0], True), (CASES[1], True)], ids=str
)
def test_the_gradient_is_the_cpus_and_is_captured_only_once(case, compile, monkeypatch):
    def gradient(belief, device):
        context, *rest = (x.to(device) for x in make_log(belief, rounds=70))
        return torch.autograd.grad(belief(context.requires_grad_(), *rest).sum(), context)[0]

    (moved,) = on_gpu(belief := players(case)[0].filter)
    if compile:
        moved.compile()
        gradient(moved, GPU)
        monkeypatch.delattr(torch.cuda, "graph")
    assert_near(gradient(moved, GPU), gradient(belief, "cpu"))


@eager_and_compiled
def test_requests_get_the_cpus_answers(compile):
    def serve(agent, device):
        if compile and device == GPU:
            agent.compile()
        log = [x.to(device) for x in random_log(agent.filter, 8, missing=0.2)]
        answers = [(agent.select(row[0]), agent.update(*row)) for row in zip(*log, strict=True)]
        agent.add_arms(1)
        agent.remove_arms([0])
        return answers, agent.update(*log), agent.select(log[0], top_k=2), agent.probabilities(log[0])

    agent = tb.Agent(tb.AdaptiveFilter(3, 2), seed=0)
    assert_near(serve(*on_gpu(agent), GPU), serve(agent, "cpu"))


@pytest.mark.parametrize("kind", [tb.MomentFilter, tb.AdaptiveFilter])
def test_smoothing_is_the_cpus(kind):
    log = random_log(belief := kind(3, 2, batch_shape=(2,)), 70, missing=0.2)
    found, expected = on_gpu(belief)[0].smooth(*on_gpu(*log)), belief.smooth(*log)
    assert_near((found.mean, found.stddev), (expected.mean, expected.stddev))


def test_fitting_and_evaluating_a_log_are_the_cpus():
    belief = tb.MomentFilter(3, 2, dynamics=tb.RandomWalk(0.01, learnable=True))
    log, (moved,) = random_log(belief, 200), on_gpu(belief)
    tb.fit(belief, *log)
    tb.fit(moved, *on_gpu(*log))
    assert_near(moved.dynamics.variance, belief.dynamics.variance, rtol=1e-2)
    agent = tb.Agent(belief, seed=0)
    decisions = tb.Decisions(log[0], torch.arange(200) % 3, log[2], torch.full((200,), 1 / 3))
    found, expected = (tb.evaluate(each, decisions).agent for each in (*on_gpu(agent), agent))
    assert_near((found.dr.value, found.replay.value), (expected.dr.value, expected.replay.value))


@eager_and_compiled
def test_a_live_agent_serves_from_a_gpu_and_its_file_opens_on_the_cpu(compile, tmp_path):
    pytest.importorskip("duckdb")
    table = {"age": range(60), "item": ["hat", "sock"] * 30, "click": [1, 0, 0] * 20, "p": 0.5}
    pd.DataFrame(table).assign(age=lambda x: x.age % 7).to_csv(tmp_path / "log.csv", index=False)
    log = tb.data.load_log(tmp_path / "log.csv", action="item", reward="click", propensity="p")
    agent = tb.Agent(tb.AdaptiveFilter(2, len(log.encoding.names)), seed=0)
    expected, found = (tb.LiveAgent.from_log(each, log) for each in (agent, *on_gpu(agent)))
    if compile:
        found.compile()
    for age in range(5):
        choices = [live.select({"age": age}) for live in (expected, found)]
        assert choices[0].arm == choices[1].arm and choices[0].propensity == pytest.approx(choices[1].propensity)
        for live in expected, found:
            live.update({"age": age}, choices[0].arm, age % 2)
    found.save(tmp_path / "agent.pt")
    loaded = tb.load_agent(tmp_path / "agent.pt")
    assert loaded.probabilities({"age": 1}) == pytest.approx(expected.probabilities({"age": 1}))


@eager_and_compiled
def test_the_network_filter_plays_the_cpus_game(compile):
    shared = {"batch_shape": (2,), "seed": 0, "dtype": torch.float64}
    pair = tb.Agent(tb.NetworkFilter(4, 1, arm_dim=10, **shared), seed=0), tb.envs.TurningBandit(**shared)
    found, expected = tb.simulate(*on_gpu(*pair), 12, compile), tb.simulate(*pair, 12, False)
    assert_near((found.action, found.log_prob), (expected.action, expected.log_prob))


def rings(rounds=400):
    """A table that no linear rule fits. Chance makes 200 mistakes."""
    contexts = tb.Noise.seeded(0).normal((rounds, 2))
    return tb.envs.TableBandit(contexts, (contexts.norm(dim=1) > 1.18).long(), batch_shape=(2,), device=GPU)


@pytest.mark.parametrize("kind", [tb.MomentFilter, tb.LaplaceFilter])
def test_the_neural_agent_learns(kind):
    likelihood = tb.Logistic() if kind is tb.LaplaceFilter else None
    agent = tb.neural_agent(2, 2, filter=kind, likelihood=likelihood, features=64, batch_shape=(2,), device=GPU, seed=0)
    learner = tb.OnlineLearner(agent, steps=2, buffer_size=256, seed=0)
    result = tb.compare({"a": agent}, rings(), 400, learners={"a": learner}, compile=False, progress=False)
    assert result.curves["a"]["cumulative_regret"][-1] < 90


@pytest.mark.parametrize("name", baselines.__all__)
def test_a_baseline_scores_as_on_the_cpu(name):
    training = {} if name == "LinUCB" else {"interval": 4, "steps": 2, "batch_size": 8}
    agent = getattr(baselines, name)(2, 2, batch_shape=(2,), seed=0, **training)
    found, expected = tb.simulate(*on_gpu(agent), rings(), 12), tb.simulate(agent, rings().cpu(), 12)
    assert_near(found.action, expected.action)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_run_resumes_exactly(precision, tmp_path):
    learner = {"steps": 1, "interval": 8, "buffer_size": 24}
    neural = {"class_path": "neural_agent", "init_args": {"features": 64}, "learner": learner}
    config = write_config(tmp_path / "run.yaml", rounds=128, agents={"linear": {}, "neural": neural})
    options = config, "--device", GPU, "--precision", precision, "--out"
    run(*options, tmp_path / "whole")
    run(*options, tmp_path / "cut", "--rounds", 64)
    run("--resume", tmp_path / "cut", "--rounds", 128)
    assert curves(tmp_path / "cut").equals(curves(tmp_path / "whole"))
