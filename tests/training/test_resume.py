import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from running import curves, run, scalars, summary, write_config

from torchbandit.checkpoints import load_checkpoint
from torchbandit.compiling import Runner
from torchbandit.simulation import Rollout
from torchbandit.training import online
from torchbandit.training.config import read_yaml
from torchbandit.training.experiment import Experiment


def module(name, **settings):
    return {"class_path": name, "init_args": settings}


DRIFT = module("RandomWalk", variance=0.01)
LEARNER = {"steps": 1, "interval": 8, "window": 4, "buffer_size": 12}
NETWORK = module("torchbandit.MLP", out_features=1, hidden=[4], dropout=0.2)
FILTERS = {
    "laplace": module("LaplaceFilter", dynamics=DRIFT),
    "moment": module("MomentFilter", dynamics=module("Discount", rate=0.01)),
    "adaptive": "AdaptiveFilter",
    "particles": module("ParticleFilter", num_particles=16, dynamics=DRIFT),
    "unknown": module("ParticleFilter", num_particles=16, dynamics="UnknownLinearDynamics"),
}
EVERY_KIND = {name: {"filter": spec} for name, spec in FILTERS.items()}
EVERY_KIND |= {f"{name}-net": {**agent, "encoder": NETWORK, "learner": LEARNER} for name, agent in EVERY_KIND.items()}
EVERY_KIND |= {"blocks": {**module("neural_agent", features=64), "learner": LEARNER}}

# Lightning starts the second process on this same script.
TWO_PROCESSES = '''
import torch
import torchbandit as tb
from torchbandit.cli import main

def gather(*args, group, real=torch.distributed.gather_object):
    """On GPUs the default group is NCCL's, which would take the objects through a GPU."""
    assert group is not torch.distributed.group.WORLD and torch.distributed.get_backend(group) == "gloo"
    real(*args, group=group)

def learn(learner, *args, real=tb.OnlineLearner.learn):
    """As after a jump in one process alone, its learner falls due at other rounds."""
    loss = real(learner, *args)
    if not learner.optimising.shared:
        for due in learner.due, learner.retraining_due:
            due -= torch.distributed.get_rank()
    return loss

torch.distributed.gather_object, tb.OnlineLearner.learn = gather, learn
for words in "c.yaml --out whole", "c.yaml --out broken --rounds 11", "--resume broken --rounds 20":
    main(["run", *words.split()])
    torch.distributed.barrier()
'''


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def states(folder):
    """Return each process's tensors, with the curves' own among them."""
    return [
        {f"{key}/{name}": x for key, value in shard.items() for name, x in as_dict(value).items()}
        for shard in load_checkpoint(Path(folder, "checkpoint.pt"))["shards"]
    ]


def as_dict(value):
    return value if isinstance(value, dict) else {"": value}


def assert_same_run(first, second):
    torch.testing.assert_close(states(first), states(second), rtol=0, atol=0, equal_nan=True)
    assert all(Path(first, x).read_bytes() == Path(second, x).read_bytes() for x in ("curves.csv", "replicas.csv"))
    assert summary(first) == summary(second)


def test_every_filter_resumes_exactly_from_the_middle_of_a_step(monkeypatch, capsys):
    monkeypatch.setattr(online.Comparison, "_default_step", lambda _: 7)
    config = write_config("c.yaml", rounds=26, delay=2, checkpoint_seconds=0, agents=EVERY_KIND)
    run(config, "--out", "whole")

    def interrupt(rollout, rounds, play=Rollout.forward):
        result = play(rollout, rounds)
        if rollout.agent.encoder is not None and rollout.env.round > 14:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patched, pytest.raises(SystemExit) as stop:
        patched.setattr(Rollout, "forward", interrupt)
        run(config, "--out", "broken")
    assert stop.value.code == 130 and "--resume broken" in capsys.readouterr().err
    assert states("broken")[0]["players.0.rollout.env.round/"] == 14
    run("--resume", "broken")
    assert_same_run("whole", "broken")
    assert all(scalars("whole", name) == scalars("broken", name) for name in EVERY_KIND)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_resume_after_ctrl_c_and_then_kill():
    agents = {"a": {"filter": "MomentFilter"}}
    config, checkpoint = (
        write_config("c.yaml", rounds=2100, checkpoint_seconds=0, agents=agents),
        Path("b/checkpoint.pt"),
    )
    run(config, "--out", "whole")

    def saved():
        return checkpoint.exists() and checkpoint.stat().st_size

    for words, how, status in ([config, "--out", "b"], signal.SIGINT, 130), (["--resume", "b"], signal.SIGKILL, -9):
        before = saved()
        with subprocess.Popen(
            [sys.executable, "-m", "torchbandit", "run", *words],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Background jobs inherit "ignore".
        ) as process:
            while saved() == before and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(how)
            assert b"Traceback" not in process.communicate()[1] and process.returncode == status
    assert not Path("b/summary.json").exists()
    run("--resume", "b")
    assert_same_run("whole", "b")
    assert scalars("whole", "a") == scalars("b", "a")
    assert not list(Path("b").glob(".saving-*"))


def test_a_run_stopped_before_its_first_checkpoint_starts_again():
    run(write_config("c.yaml"), "--out", "a")
    first, points = summary("a"), scalars("a", "a")
    for name in "checkpoint.pt", "summary.json":
        Path("a", name).unlink()
    run("--resume", "a")
    assert summary("a") == first and scalars("a", "a") == points


def test_what_cannot_be_resumed_is_refused(capsys):
    Path("t.csv").write_text("x,y\n1.5,a\n2.5,b\n0.5,a\n")
    run("--data", "t.csv", "--label", "y", "--out", "a")
    run("--data", "t.csv", "--label", "y", "--out", "a", "--resume", "a")
    whole = Path("a/checkpoint.pt").read_bytes()

    def refused(cause, *words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run("--resume", *words)
        assert stop.value.code == 1 and cause in capsys.readouterr().err

    refused("no run to resume", "elsewhere")
    refused("can't change seed", "a", "--seed", 1)
    refused("give only --resume and --rounds", "a", "--out", "b")
    refused("already played 3", "a", "--rounds", 2)
    Path("t.csv").write_text("x,y\n1.5,a\n2.5,b\n0.5,b\n")
    refused("has changed", "a")
    assert Path("a/checkpoint.pt").read_bytes() == whole
    Path("a/checkpoint.pt").write_bytes(whole[: len(whole) // 2])
    refused("damaged", "a")


def test_a_table_that_has_moved_can_be_named_again(capsys):
    Path("t.csv").write_text("x,y\n1.5,a\n2.5,b\n0.5,a\n")
    run("--data", "t.csv", "--label", "y", "--out", "whole")
    run("--data", "t.csv", "--label", "y", "--out", "a", "--rounds", 1)
    Path("t.csv").rename("moved.csv")
    Path("other.csv").write_text("x,y\n1.5,a\n2.5,b\n0.7,a\n")
    for words, cause in ([], "give it with --data"), (["--data", "other.csv"], "has changed"):
        with pytest.raises(SystemExit):
            run("--resume", "a", *words)
        assert cause in capsys.readouterr().err
    run("--resume", "a", "--data", "moved.csv", "--features", "x", "--rounds", 2)
    run("--resume", "a", "--rounds", 3)
    assert_same_run("whole", "a")


def test_a_broken_compiler_is_one_line_unless_compiling_is_demanded(monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("the compiler\nexited with 1")

    config = write_config("c.yaml", agents={"a": {}, "b": {}}, compile=True)
    run(config, "--out", "eager", "--compile", "false")
    monkeypatch.setattr("torchbandit.compiling.graphs.find", fail)
    monkeypatch.setattr("torchbandit.compiling.runner.compiler_available", lambda: True)
    with monkeypatch.context() as patched:  # This run takes itself for compiled.
        patched.setattr(Runner, "_bind", lambda *_, **__: None)
        run(config, "--out", "resumed", "--rounds", 5)
    with pytest.raises(SystemExit):
        run(config, "--out", "demanded")
    assert "set compile to auto (RuntimeError: the compiler" in capsys.readouterr().err

    monkeypatch.setattr("torchbandit.simulation.rollout._compiling_pays", lambda *_: True)
    for folder, words in ("resumed", ["--resume", "resumed", "--rounds", 12]), ("auto", [config, "--compile", "auto"]):
        run(*words, "--out", folder)
        (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line.lower()]
        assert warning.endswith("RuntimeError: the compiler exited with 1")
        assert_same_run("eager", folder)
    assert load_checkpoint("resumed/checkpoint.pt")["compiled"] == {"a": True, "b": True}


def test_two_processes_shard_pool_average_and_resume():
    shared = {"filter": "MomentFilter", "encoder": NETWORK, "shared_encoder": True, "learner": LEARNER}
    own = {**module("neural_agent", features=8), "learner": LEARNER}
    agents = {"particles": EVERY_KIND["particles"], "shared": shared, "own": own}
    config = write_config("c.yaml", rounds=20, replicas=4, devices=2, agents=agents)
    Path("script.py").write_text(TWO_PROCESSES)
    subprocess.run(
        [sys.executable, "script.py"], check=True, timeout=300, env={**os.environ, "MASTER_ADDR": "127.0.0.1"}
    )
    assert_same_run("whole", "broken")

    # Each process ends just where its share would have on its own, so none was overwritten.
    experiment, saved, regrets = Experiment(read_yaml(config)), states("whole"), []
    for rank, state in enumerate(saved):
        shard = experiment.shard(rank, torch.device("cpu"))
        regrets.append(Rollout(shard.agents["particles"], shard.env)(20).regret.double().sum(0))
        alone = shard.agents["particles"].filter.state_particles
        torch.testing.assert_close(state["players.0.rollout.agent.filter.state_particles/"], alone)
    pooled, totals = torch.cat(regrets), summary("whole")["agents"]["particles"]
    assert len(pooled.unique()) == 4 and summary("whole")["replicas"] == 4
    assert (totals["regret"], totals["regret_se"]) == pytest.approx((pooled.mean().item(), pooled.std().item() / 2))
    each = pd.read_csv("whole/replicas.csv").query("agent == 'particles'")
    assert each["regret"].tolist() == pytest.approx(pooled.tolist()) and each["reward"].mean() == totals["reward"]
    assert curves("whole").filter(like="share_").sum(axis=1).to_numpy() == pytest.approx(1)

    for name, untrained in shard.agents["shared"].encoder.named_parameters():
        first, second = (state[f"players.1.rollout.agent.encoder.{name}/"] for state in saved)
        assert torch.equal(first, second) and not torch.equal(first, untrained)
    own = [f"agent.encoder.{name}" for name, _ in shard.agents["own"].encoder.named_parameters() if "weight" in name]
    for key in "env.key", "agent.key", *own:
        assert not torch.equal(*(state[f"players.2.rollout.{key}/"] for state in saved))


def test_the_first_releases_checkpoint_still_opens(capsys):
    """It holds 17 rounds of each filter and of the MLP agent. Users hold such files: never remake it."""
    for folder in "kept", "resumed":
        Path(folder).mkdir()
        shutil.copy(Path(__file__).parents[1] / "checkpoints/run-0.1.0.pt", Path(folder, "checkpoint.pt"))
    run("--resume", "resumed")
    (resumed,), (kept,) = states("resumed"), states("kept")
    torch.testing.assert_close({key: resumed[key] for key in kept}, kept, rtol=0, atol=0, equal_nan=True)
    first = curves("resumed")
    run("--resume", "resumed", "--rounds", 25)
    longer = curves("resumed")
    assert list(summary("resumed")["agents"]) == [*FILTERS, "mlp"] and longer["round"].max() == 25
    assert longer[longer["round"] <= 17].reset_index(drop=True).equals(first)
    each = pd.read_csv("resumed/replicas.csv")
    assert each["reward"].isna().all() and "kept no replica's own reward" in capsys.readouterr().err
    regrets = {name: totals["regret"] for name, totals in summary("resumed")["agents"].items()}
    assert each.groupby("agent")["regret"].mean().to_dict() == pytest.approx(regrets)
