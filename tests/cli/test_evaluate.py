import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchbandit as tb
from torchbandit.cli import main

ROLES = ["--action", "item", "--reward", "click", "--propensity", "p"]


def clicks(rows=40):
    """Young visitors click on "=Café", and old ones on "007"."""
    random = np.random.default_rng(0)
    age, item = random.uniform(20, 60, rows).round(1), random.choice(3, rows, p=[0.5, 0.25, 0.25])
    columns = {
        "user_id": random.integers(10**6, size=rows),
        "when": pd.Timestamp("2024-05-10 09:00") + pd.to_timedelta(7 * np.arange(rows), "h"),
        "age": age,
        "device": random.choice(["phone", "téléviseur"], rows),
        "item": np.array(["../hat", "=Café", "007"])[item],
        "click": (random.random(rows) < np.where(item == 1 + (age > 40), 0.8, 0.1)).astype(int),
        "p": np.array([0.5, 0.25, 0.25])[item],
    }
    return pd.DataFrame(columns)


def said(capsys):
    return " ".join(capsys.readouterr().out.split())


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def evaluate(table, *options, out="out"):
        Path("log.csv").write_bytes((table if isinstance(table, str) else table.to_csv(index=False)).encode())
        main(["evaluate", "log.csv", *ROLES, *options, "--out", out])
        return json.loads(Path(out, "summary.json").read_text(), parse_constant=refuse)

    return evaluate


def test_from_a_log_to_a_warm_agent(evaluate, capsys):
    table = clicks(1200)
    summary, printed = evaluate(table, "--time", "when"), capsys.readouterr().out
    assert list(summary) == ["rows", "agents"] and summary["rows"] == 1200
    for found in summary["agents"].values():
        assert list(found) == ["ess", "ips", "snips", "dr", "replay"]
        assert all(each["low"] < each["value"] < each["high"] for each in list(found.values())[1:])
    default, uniform = summary["agents"]["default"]["dr"], summary["agents"]["uniform"]["ips"]
    assert uniform["value"] == pytest.approx((table.click / table.p).mean() / 3)
    assert uniform["low"] < 1 / 3 < uniform["high"] < 0.6 < default["low"] < 0.8
    assert "Numbers: 'age'\nCategories: 'device'\nLeft out: 'user_id' (id)" in printed
    assert "default earns more than logged" in printed and "No arm's expected reward moved" in printed

    lost = pd.read_csv("out/curves.csv").groupby("agent").regret_vs_logged.last()["default"]
    assert lost == pytest.approx(table.click.sum() - 1200 * default["value"])
    last = EventAccumulator("out/tensorboard/default").Reload().Scalars("regret_vs_logged")[-1]
    assert (last.step, last.value) == (1200, pytest.approx(lost))
    assert Path("out/regret.png").read_bytes().startswith(b"\x89PNG")
    assert yaml.safe_load(Path("out/config.yaml").read_text())["features"] == ["age", "device"]

    live = tb.load_agent("out")
    assert [live.select({"age": age, "device": "phone"}).arm for age in (23, 57)] == ["=Café", "007"]
    with pytest.raises(SystemExit):
        evaluate(clicks())
    assert json.loads(Path("out/summary.json").read_text()) == summary


def test_the_first_releases_checkpoint_still_opens():
    """The command wrote this file from `clicks(400)`, with `--time when`. Users hold such files: never remake it."""
    live, last = tb.load_agent(Path(__file__).parents[1] / "checkpoints/evaluate-0.1.0.pt"), clicks(400).when.max()
    assert live.arms == ["007", "../hat", "=Café"] and live.agent.counts.sum() == 400
    assert (live.clock.now, live.clock.unit) == (last.timestamp(), 7 * 3600)
    rows = [{"age": age, "device": "téléviseur", "when": last + pd.Timedelta(hours=1)} for age in (23, 57)]
    assert [choice.arm for choice in live.select(rows)] == ["=Café", "007"]
    before = live.agent.filter.posterior(live.encoding.encode(rows[0])).mean[2]
    live.update(rows[0], "=Café", 0)
    assert 0.7 < live.agent.filter.posterior(live.encoding.encode(rows[0])).mean[2] < before


def test_a_log_that_shows_nothing_says_so(evaluate, capsys):
    table = clicks(100).assign(click=[1, None, *[0] * 98])
    assert evaluate(table, "--features")["rows"] == 100
    printed = capsys.readouterr().out
    assert printed.count("This log cannot tell") == 3 and "No feature columns" in printed
    assert "Rows with no reward, which are left out: 1." in printed


def test_a_logger_that_never_explores_ranks_nothing(evaluate, capsys):
    uniform = evaluate(clicks(300).assign(p=1))["agents"]["uniform"]
    printed = said(capsys)
    assert "Nothing is ranked" in printed and "the propensities are too high" in printed and " earns" not in printed
    assert uniform["dr"]["high"] > 0.7


def even_log(rows, arms=3):
    """A uniform logger, and arms that all pay 0.1."""
    random = np.random.default_rng(0)
    columns = {"item": random.integers(arms, size=rows), "click": (random.random(rows) < 0.1) * 1, "p": 1 / arms}
    return pd.DataFrame(columns | {"age": random.normal(size=rows)})


def test_propensities_that_are_too_low_are_named_and_nothing_is_ranked(evaluate, capsys):
    summary, printed = evaluate(even_log(400, 2).assign(p=0.1)), said(capsys)
    assert "Nothing is ranked. The propensities can't be right: arm '" in printed and " earns" not in printed
    assert summary["agents"]["default"]["dr"] == {"value": None, "low": 0, "high": 1}


def test_columns_that_the_decision_produced_change_no_verdict(evaluate, capsys):
    table = even_log(1500)
    leaky = table.assign(landing=("/" + table.item.astype(str)).where(table.click == 1), price=5 + 10 * table.item)
    summary, printed = evaluate(leaky), said(capsys)
    assert "'price' (tells which action" in printed and "'landing' (tells the reward" in printed
    assert printed.count("This log cannot tell") == 3 and summary == evaluate(table, out="clean")
    assert summary["agents"]["default"]["dr"]["low"] < 0.1 < summary["agents"]["default"]["dr"]["high"]
    evaluate(leaky, "--features", "age", "price", out="named")
    assert "Nothing is ranked. The features 'price' tell which action" in said(capsys)


def test_a_catalogue_that_changes(evaluate, capsys):
    table, first = even_log(900), np.arange(900) // 300 * 3
    table = table.assign(item=table.item + first, offer=[f"{n}|{n + 1}|{n + 2}" for n in first])
    evaluate(table.drop(columns="offer"), out="blind")
    printed = said(capsys)
    assert (
        "these arms seem to come and go: '0', '1'" in printed and "--available" in printed and " earns" not in printed
    )

    uniform, printed = evaluate(table, "--available", "offer")["agents"]["uniform"], said(capsys)
    assert (uniform["ips"]["value"], uniform["ess"]) == pytest.approx((table.click.mean(), 900))
    assert uniform["dr"]["high"] - uniform["dr"]["low"] < 0.05 and "Warning" not in printed


def test_the_saved_agent_predicts_on_the_scale_that_it_learned_on(evaluate):
    table = even_log(4000, 2)
    table["age"] += 3 * (table.index > 3000)
    table["click"] = 1 * (np.random.default_rng(1).logistic(size=4000) < table.age - 2)
    evaluate(table)
    live = tb.load_agent("out")
    predicted = live.agent.filter.posterior(live.encoding.encode([{"age": age} for age in (0, 2, 4)])).mean.mean(1)
    assert predicted.tolist() == pytest.approx([0.119, 0.5, 0.881], abs=0.04)


def test_a_planted_jump_is_named_placed_and_drawn(evaluate, capsys):
    table = even_log(1500).assign(when=pd.date_range("2024-05-01", periods=1500, freq="h"))
    table.loc[(table.item == 2) & (table.index >= 900), "click"] ^= 1
    evaluate(table.assign(item=np.array(["a", "b", r"$\bad$"])[table.item]), "--time", "when")
    row, time = re.search(r"moved: '\$.*bad\$' near row (\d+) \((.*?)\)\.", said(capsys)).groups()
    assert abs(int(row) - 900) < 30 and pd.Timestamp(time) == table.when[int(row) - 1]
    (image,) = EventAccumulator("out/tensorboard/default").Reload().Images("expected_reward")
    assert (imread("out/arms.png")[..., :3] == imread(io.BytesIO(image.encoded_image_string))).all()


def test_categorical(evaluate, capsys):
    evaluate(clicks().assign(shop=np.arange(40) % 4), "--categorical", "shop")
    assert "Categories: 'device', 'shop'" in said(capsys)


@pytest.mark.parametrize(
    ("rows", "change", "options"),
    [
        (2, {}, []),
        (20, {"item": "hat", "p": 1}, []),
        (20, {"click": 0}, []),
        (20, {"click": 2.5}, ["--reward-stddev", "1"]),
        (20, {"click": 2.5}, []),
        (20, {"p": [1e-200, *[0.5] * 19]}, []),
    ],
)
def test_degenerate_logs_give_valid_results(evaluate, rows, change, options):
    table = clicks(rows).assign(**change)
    agents = evaluate(table, *options)["agents"]
    assert agents["logged"]["ips"]["value"] == pytest.approx(table.click.mean())
    assert all(found["dr"]["low"] <= found["dr"]["high"] for found in agents.values())


@pytest.mark.parametrize("told", [False, True])
def test_real_rewards_in_any_unit(evaluate, capsys, told):
    table = clicks(200).assign(click=lambda frame: frame.click + frame.age / 50)
    euros = evaluate(table, *["--reward-stddev", "0.4"] * told)["agents"]["default"]
    assert ("read as real numbers" in said(capsys)) != told
    table_in_cents = table.assign(click=100 * table.click)
    cents = evaluate(table_in_cents, *["--reward-stddev", "40"] * told, out="cents")["agents"]["default"]
    assert cents["dr"] == pytest.approx({key: 100 * value for key, value in euros["dr"].items()}, rel=1e-4)
    assert euros["dr"]["value"] > table.click.mean() + 0.2


def test_a_spreadsheets_export_gives_the_clean_result(evaluate):
    table = clicks()
    messy = table.rename(columns=lambda name: f" {name.upper()} ").to_csv(
        index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", lineterminator="\r\n\r\n"
    )
    assert evaluate(f"\ufeffClicks in May\r\n{messy}", "--time", "when", out="a") == evaluate(table, "--time", "when")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"p": 0}, [], "column 'p', row 7: '0' is not a propensity in (0, 1]"),
        ({"p": 1.5}, [], "column 'p', row 7: '1.5' is not a propensity"),
        ({"age": "#DIV/0!"}, [], "column 'age', row 7"),
        ({}, ["--time", "day"], "the time column 'day' is missing"),
        ({}, ["--features", "click"], "column 'click' is the reward"),
        ({}, ["--block-size", "0"], "--block-size must be at least 1"),
        ({}, ["--reward-stddev", "0"], "reward_stddev must be a positive number"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(evaluate, capsys, change, options, message):
    table = clicks().astype(object)
    for column, value in change.items():
        table.loc[5, column] = value
    with pytest.raises(SystemExit) as stopped:
        evaluate(table, *options)
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 1 and message in line and not Path("out").exists()


def test_estimates_agree_with_the_open_bandit_pipeline(real_data):
    pytest.importorskip("obp")
    from experiments.studies import log_obp

    for name, ours, theirs in log_obp.compare(real_data / "obd/random/men/men.csv.gz", 1000):
        assert ours == pytest.approx(theirs, abs=1e-12), name
