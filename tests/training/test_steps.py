"""How many rounds a comparison plays in one of Lightning's steps."""

import pytest

import torchbandit as tb
from torchbandit.training import online


@pytest.mark.parametrize(("decisions", "expected"), [(1, 1), (14, 4), (127, 32), (128, 64), (1000, 64)])
def test_an_eager_step_divides_64_rounds(decisions, expected, monkeypatch):
    monkeypatch.setattr(online, "_DECISIONS_A_STEP", decisions)
    agent = tb.Agent(tb.MomentFilter(2, 1, batch_shape=(2,)), seed=0)
    env = tb.envs.DriftingBandit(2, 1, batch_shape=(2,), seed=0)
    assert tb.compare({"a": agent}, env, 2, compile=False, progress=False).rounds_per_step == expected
