import copy

import numpy as np
import pandas as pd
import pytest
import torch
from running import REPLICAS, agent, bandit, curves, neural, scalars, summary
from scipy import stats

import torchbandit as tb
from torchbandit import compiling
from torchbandit.training import board, online
from torchbandit.training.baselines import label_baselines
from torchbandit.training.results import paired_difference

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    monkeypatch.setattr(online.Comparison, "_default_step", lambda _: 7)


def test_curves_files_and_tensorboard_match_simulate(tmp_path, monkeypatch):
    monkeypatch.setattr(online, "_POINTS", 8)

    def particles():
        return agent(tb.ParticleFilter, num_particles=32, seed=2)

    player = particles()
    result = tb.simulate(copy.deepcopy(player), bandit(), 30, compile=False, delay=2)
    tb.compare({"other": agent(), "p": player}, bandit(), 30, out=tmp_path, compile=False, delay=2, progress=False)

    raw = {name: x.double().numpy() for name, x in result._asdict().items() if x is not None}
    total = raw["regret"].cumsum(0)
    error = total.std(1, ddof=1) / np.sqrt(REPLICAS)
    expected = {
        "round": np.arange(1, 31),
        "cumulative_regret": total.mean(1),
        "cumulative_regret_se": error,
        "cumulative_reward": raw["payoff"].cumsum(0).mean(1),
        "reward_ratio": 1 - total.sum(1) / raw["best_reward"].cumsum(0).sum(1),
        "log_evidence": raw["log_prob"].cumsum(0).mean(1),
        "log_loss": -raw["log_prob"].mean(1),
        **{name: raw[name].mean(1) for name in ("regret", "spread", "ess", "best_reward", "estimated_reward")},
        **{f"share_{arm}": (raw["action"] == arm).mean(1) for arm in range(3)},
    }
    table = curves(tmp_path).query("agent == 'p'")
    for name, values in expected.items():
        np.testing.assert_allclose(table[name], values, rtol=1e-5, atol=1e-6, err_msg=name)
    totals = {"regret": total[-1].mean(), "regret_se": error[-1], "reward": raw["payoff"].sum(0).mean()}
    assert summary(tmp_path)["agents"]["p"] == pytest.approx(totals)

    own = pd.read_csv(tmp_path / "replicas.csv").query("agent == 'p'")
    np.testing.assert_allclose(own.iloc[:, 1:], np.c_[range(REPLICAS), total[-1], raw["payoff"].sum(0)], rtol=1e-6)

    points, rounds = scalars(tmp_path, "p"), np.array([4, 8, 12, 16, 20, 24, 28, 30])
    for tag, values in {
        "regret/cumulative": total.mean(1)[rounds - 1],
        "regret/average": total.mean(1)[rounds - 1] / rounds,
        "regret_bands/cumulative_high": (total.mean(1) + 2 * error)[rounds - 1],
        "regret_bands/average_low": (total.mean(1) - 2 * error)[rounds - 1] / rounds,
        "reward/ratio": expected["reward_ratio"][rounds - 1],
        "uncertainty/log_evidence": expected["log_evidence"][rounds - 1],
        "uncertainty/log_loss": [x.mean() for x in np.split(expected["log_loss"], rounds[:-1])],
        "uncertainty/spread": [x.mean() for x in np.split(expected["spread"], rounds[:-1])],
        "uncertainty/effective_sample_size": [x.mean() for x in np.split(expected["ess"], rounds[:-1])],
        "share/2": [x.mean() for x in np.split(expected["share_2"], rounds[:-1])],
    }.items():
        np.testing.assert_allclose(points[tag], np.c_[rounds, values], rtol=1e-5, atol=1e-6, err_msg=tag)
    assert "uncertainty/effective_sample_size" not in scalars(tmp_path, "other")
    banded = [tag for charts in board._LAYOUT.values() for _, tags in charts.values() for tag in tags]
    assert len(banded) == 6 and set(banded) <= set(points)  # TensorBoard takes these as exact names.


def test_agents_face_the_same_draws_and_nothing_else_changes():
    env, before = bandit(), torch.get_rng_state()
    played = tb.compare({"a": agent(), "b": agent(policy=tb.Uniform())}, env, 10, compile=False, progress=False).curves
    assert torch.equal(played["a"]["best_reward"], played["b"]["best_reward"])
    assert not torch.equal(played["a"]["regret"], played["b"]["regret"])
    assert env.round == 0 and torch.equal(torch.get_rng_state(), before)


def test_an_encoder_trains_in_mixed_precision_and_the_filter_stays_out_of_it():
    player, seen = neural(), set()
    before = copy.deepcopy(player.encoder.state_dict())
    next(x for x in player.encoder.modules() if isinstance(x, torch.nn.Linear)).register_forward_hook(
        lambda _, inputs, output: seen.add(output.dtype)
    )
    learners = {"net": tb.OnlineLearner(player, steps=1, seed=0)}
    mixed = tb.compare(
        {"net": player, "a": agent()}, bandit(), 20, precision="bf16-mixed", learners=learners, compile=False
    )
    plain = tb.compare({"a": agent()}, bandit(), 20, compile=False)
    assert torch.bfloat16 in seen and player.filter.covariance.dtype == torch.float64
    assert all(not torch.equal(x, before[name]) for name, x in player.encoder.named_parameters())
    assert torch.equal(mixed.curves["a"]["log_loss"], plain.curves["a"]["log_loss"])


@pytest.mark.compiler
def test_compiled_runs_resume_exactly_and_new_rounds_or_seeds_never_recompile(tmp_path, monkeypatch):
    def play(seed, rounds, **options):
        return tb.compare({"a": agent(seed=seed)}, bandit(seed), rounds, compile=True, **options)

    monkeypatch.setattr(compiling.graphs, "own_graphs", {})
    whole = play(0, 23)
    play(0, 10, out=tmp_path)
    rest = play(1, 23, out=tmp_path, resume=True)
    torch.testing.assert_close(rest.curves, whole.curves, rtol=0, atol=0)
    assert whole.compiled == {"a": True} and len(compiling.graphs.own_graphs) == 1


@pytest.mark.compiler
def test_a_class_that_cannot_be_traced_runs_eagerly_unless_compiling_is_demanded(monkeypatch):
    class Branching(tb.Policy):
        def score(self, posterior, counts, round, noise):
            return posterior.mean if round > 3 else -counts.double()

    monkeypatch.setattr("torchbandit.simulation.rollout._SECONDS_TO_COMPILE", 0)
    with pytest.warns(UserWarning, match="running eagerly"):
        finished = tb.compare({"a": agent(policy=Branching())}, bandit(), 5)
    assert finished.compiled == {"a": False} and finished.done == 5
    with pytest.raises(ValueError, match="can't be compiled"):
        tb.compare({"a": agent(policy=Branching())}, bandit(), 5, compile=True)


def test_mistakes_in_a_script_are_named():
    one = agent()
    with pytest.raises(ValueError, match="filter of its own"):
        tb.Comparison({"a": one, "b": one}, bandit(), 5)
    with pytest.raises(ValueError, match="learners"):
        tb.Comparison({"a": one}, bandit(), 5, learners={"a": tb.OnlineLearner(neural())})


def test_an_interrupted_comparison_puts_its_agents_back_on_their_device(monkeypatch):
    """Lightning ends by moving its module to the CPU. Here a flag stands for that move."""
    moved = []
    monkeypatch.setattr(tb.Comparison, "cpu", lambda self: moved.append("away"))
    monkeypatch.setattr(tb.Comparison, "to", lambda self, device: moved.append(device))
    monkeypatch.setattr(tb.Comparison, "on_train_end", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tb.compare({"a": agent()}, bandit(), 2, progress=False)
    assert moved[-2:] == ["away", torch.device("cpu")]


@pytest.mark.parametrize("replicas", [2, 3, 8, 5000])
def test_a_paired_difference_has_students_interval(replicas):
    first, second = torch.randn(2, replicas, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).cumsum(0)
    expected = (second - first).mean().item(), *stats.ttest_rel(second, first).confidence_interval()
    assert paired_difference(second, first) == pytest.approx(expected, rel=1e-4)


def test_the_table_pairs_the_replicas_and_the_plot_draws_the_curves():
    rules = {"rule": label_baselines(torch.arange(20) % 3, 3)["uniform"]}
    agents = {"a": agent(), "twin": agent(), "b": agent(policy=tb.Uniform())}
    played = tb.compare(agents, bandit(), 20, baselines=rules, progress=False)
    totals = {name: each["regret"] for name, each in played.replica_totals.items()}
    rows = dict(line.split(maxsplit=1) for line in played.table().splitlines())
    assert rows["twin"].endswith(" 0.0 [0.0, 0.0]") and totals["rule"].tolist() == pytest.approx([40 / 3] * REPLICAS)
    for name in "b", "rule":
        low, high = stats.ttest_rel(totals[name], totals["a"]).confidence_interval()
        assert rows[name].endswith(f" {(low + high) / 2:.1f} [{low:.1f}, {high:.1f}]")
    for line, columns in zip(played.plot().axes[0].lines, played.curves.values(), strict=True):
        np.testing.assert_array_equal(line.get_xydata(), np.c_[1:21, columns["cumulative_regret"]])


@pytest.mark.parametrize("delay", [0, 3, 50])
def test_baselines_match_their_definitions(delay):
    labels = np.random.default_rng(0).integers(3, size=40)
    rules = label_baselines(torch.from_numpy(labels), 3, delay)
    for row, label in enumerate(labels):
        known = labels[: max(row - delay, 0)]
        counts = np.bincount(known, minlength=3)
        leaders = counts == counts.max()
        assert rules["commonest"]["reward"][row] == pytest.approx(leaders[label] / leaders.sum())
        assert rules["repeat-last"]["reward"][row] == pytest.approx(int(known[-1] == label) if len(known) else 1 / 3)
    assert rules["uniform"]["cumulative_regret"][-1] == pytest.approx(40 * 2 / 3)
