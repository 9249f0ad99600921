"""Every filter, likelihood, dynamics and policy, through each interface. One thing changes at a time."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import yaml

import torchbandit as tb
from experiments.benchmarks.clock import once, seconds
from torchbandit.training.experiment import Experiment

REPLICAS, ARMS, DIM, ROUNDS, ROWS = 48, 6, 5, 1000, 192


def _class(name, **arguments):
    return {"class_path": name, "init_args": arguments}


def _case(kind="LaplaceFilter", likelihood="Logistic", policy="ThompsonSampling", **arguments):
    if kind != "AdaptiveFilter":
        arguments.setdefault("dynamics", _class("RandomWalk", variance=1e-3))
    env = _class("DriftingBandit", num_arms=ARMS, dim=DIM, likelihood=likelihood)
    return {"env": env, "agents": {"timed": {"filter": _class(kind, **arguments), "policy": policy}}}


_LINEAR = _class(
    "LinearDynamics", transition=(0.99 * torch.eye(DIM)).tolist(), covariance=torch.eye(DIM).div(99).tolist()
)
CASES = {
    "LaplaceFilter": _case(),
    "explicit solver": _case(solver="explicit"),
    "MomentFilter": _case("MomentFilter"),
    "AdaptiveFilter": _case("AdaptiveFilter", policy=None),
    "500 particles": _case("ParticleFilter", num_particles=500),
    "Probit": _case(likelihood="Probit"),
    "Normal": _case(likelihood="Normal"),
    "Softmax(3)": _case(likelihood=_class("Softmax", num_categories=3)),
    "Static": _case(dynamics="Static"),
    "MeanReverting": _case(dynamics=_class("MeanReverting", timescale=300)),
    "LinearDynamics": _case(dynamics=_LINEAR),
    "Discount": _case(dynamics=_class("Discount", rate=0.01)),
    "Unknown, 50 particles": _case("ParticleFilter", num_particles=50, dynamics="UnknownLinearDynamics"),
    **{name: _case(policy=name) for name in ("BayesUCB", "MomentUCB", "UCB1", "EpsilonGreedy", "Uniform")},
}


def _command(settings):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "timed.yaml").write_text(yaml.safe_dump(settings))
        words = [sys.executable, "-m", "torchbandit", "run", f"{folder}/timed.yaml", "--out", f"{folder}/out"]
        return once(lambda: subprocess.run(words, check=True, capture_output=True))


def _lightning(agent, env, rounds, compile):
    with tempfile.TemporaryDirectory() as folder:
        tb.compare({"timed": agent}, env, rounds, out=folder, compile=compile, progress=False)


def row(bench, case):
    replicas, rounds, rows = bench.shrink((REPLICAS, ROUNDS, ROWS))
    settings = {**case, "replicas": replicas, "rounds": rounds, "device": bench.device, "compile": not bench.quick}
    agents, env, _ = Experiment(settings).shard(0, torch.device(bench.device))
    agent, log = agents["timed"], tb.simulate(agents["timed"], env, rows, compile=False, keep_contexts=True)
    context = log.context.to(log.reward.dtype).requires_grad_()

    def calls():
        for each, reward in zip(context.detach()[:32], log.reward, strict=False):
            agent.update(each, agent.select(each), reward)

    times = {"eager calls": seconds(calls) / min(rows, 32)}
    bench.compiled(agent)
    times["compiled calls"] = seconds(calls) / min(rows, 32)
    times["forward, backward"] = seconds(lambda: agent.filter(context, log.action, log.reward).sum().backward()) / rows
    times["simulate"] = seconds(lambda: tb.simulate(agent, env, rounds)) / rounds
    cells = {name: f"{1e6 * each:,.0f}" for name, each in times.items()}
    cells["Lightning, s"] = f"{once(lambda: _lightning(agent, env, rounds, not bench.quick)):.1f}"
    return {**cells, "command, s": f"{_command(settings):.1f}"}


def tables(bench):
    cases = list(CASES.items())[: 1 if bench.quick else None]
    yield "µs a round", {name: row(bench, case) for name, case in cases}
