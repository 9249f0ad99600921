"""Wide filters and large banks are played in blocks, which must give what single rounds do."""

import copy
from functools import partial

import pytest
import torch
from samples import assert_equal, double
from torch.testing import assert_close

import torchbandit as tb
from torchbandit.simulation import block_kinds

DIM, CLOSE = 66, {"rtol": 1e-7, "atol": 1e-8}
FILTERS = {
    "laplace": lambda *sizes, **kw: tb.LaplaceFilter(*sizes, dynamics=tb.RandomWalk(0.01), **kw),
    "static": partial(tb.MomentFilter, likelihood=tb.Normal(0.5), prior_mean=0.1),
    "adaptive": tb.AdaptiveFilter,
    "real": partial(tb.AdaptiveFilter, likelihood=tb.Normal(None)),
    "given prior": partial(tb.AdaptiveFilter, prior_variance=2.0),
}


@pytest.fixture
def packing_any_bank(monkeypatch):
    monkeypatch.setattr(block_kinds, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(block_kinds, "_FEWEST_VALUES_A_MEMBER", 0)


class Patchy(tb.envs.DriftingBandit):
    """Some arms are not on offer, and some rewards go missing."""

    def draw(self, noise):
        drawn = super().draw(noise)
        mask = (noise.uniform(drawn.means.shape) < 0.7) | (torch.arange(self.num_arms) == 0)
        return drawn._replace(mask=mask, rewards=drawn.rewards.where(noise.uniform(mask.shape) < 0.9, torch.nan))


def players(kind, batch=(2,), policy=None, env=Patchy, dim=DIM):
    agent = tb.Agent(FILTERS[kind](4, dim, batch_shape=batch), policy, seed=0)
    return agent, env(4, dim, batch_shape=batch, seed=0, dtype=torch.float64)


def by_hand(agent, env, rounds):
    rows = []
    for _ in range(rounds):
        drawn = env()
        action = agent.select(drawn.context, drawn.mask)
        estimate = agent.filter.posterior(agent.features(drawn.context)).estimate
        reward, mean, estimate = (
            x.gather(-1, action[..., None])[..., 0] for x in (drawn.rewards, drawn.means, estimate)
        )
        regret = drawn.means.where(drawn.mask & agent.available, 0).amax(-1) - mean
        rows.append((action, regret, estimate, agent.update(drawn.context, action, reward)))
    return [torch.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize(
    ("kind", "dim", "size"),
    [
        *((kind, DIM, 32) for kind in ("laplace", "static", "adaptive")),
        ("adaptive", 3, 8),
        ("real", 9, 8),
        ("given prior", 1, 8),
    ],
)
@pytest.mark.parametrize(("batch", "policy"), [((), tb.UCB1()), ((2, 3), None)])
def test_blocks_equal_single_rounds(kind, dim, size, batch, policy, packing_any_bank):
    agent, env = players(kind, batch, policy, dim=dim)
    agent.encoder = torch.nn.Tanh()
    agent.remove_arms([2])
    reference, same_env = copy.deepcopy((agent, env))
    assert tb.Rollout(agent, env).block == size
    result = tb.simulate(agent, env, 45, compile=False)
    found = result.action, result.regret, result.estimated_reward, result.log_prob
    assert_close(found, by_hand(reference, same_env, 45), **CLOSE)
    assert_close((agent.state_dict(), env.state_dict()), (reference.state_dict(), same_env.state_dict()), **CLOSE)
    assert_equal(agent.filter.covariance, agent.filter.covariance.mT)


def test_a_drift_for_each_replica_and_an_exact_resume():
    def rollout():
        belief = tb.MomentFilter(4, DIM, dynamics=tb.RandomWalk(double([0, 0.1])), batch_shape=(2,))
        return tb.Rollout(tb.Agent(belief, seed=0), Patchy(4, DIM, batch_shape=(2,), seed=0))

    first, second, stepped = rollout(), rollout(), rollout()
    first(32)
    second.load_state_dict(first.state_dict())
    assert_equal(second(9), first(9))
    by_hand(stepped.agent, stepped.env, 41)
    assert_close(second.agent.filter.state, stepped.agent.filter.state, **CLOSE)


def test_only_a_large_bank_is_packed_and_it_resumes_exactly():
    def rollout(replicas):
        return tb.Rollout(*players("adaptive", (replicas,), dim=12))

    assert (rollout(100).block, rollout(200).block) == (1, 8)
    whole, first, second = (rollout(200) for _ in range(3))
    expected = whole(32).log_prob
    with torch.inference_mode():
        first(16)
    second.load_state_dict(first.state_dict())
    assert_equal(second(16).log_prob, expected[16:])
    assert_equal(second.state_dict(), whole.state_dict())
    first(3)  # Too short to pack. Blocks must then take up what single rounds have left.
    assert_close(first(13).log_prob, expected[19:], **CLOSE)


def test_a_packed_bank_keeps_what_it_learned_before_an_error(packing_any_bank):
    class Failing(Patchy):
        def draw(self, noise):
            if self.round > 16:
                raise KeyboardInterrupt
            return super().draw(noise)

    (agent, env), (reference, same_env) = (players("adaptive", env=kind, dim=3) for kind in (Failing, Patchy))
    with pytest.raises(KeyboardInterrupt):
        tb.simulate(agent, env, 40, compile=False)
    by_hand(reference, same_env, 16)
    assert_close(agent.state_dict(), reference.state_dict(), **CLOSE)


@pytest.mark.compiler
@pytest.mark.parametrize(("kind", "dim"), [("static", DIM), ("adaptive", 3)])
def test_compiled_blocks_play_the_same_game(kind, dim, packing_any_bank):
    games = [players(kind, env=tb.envs.DriftingBandit, dim=dim) for _ in range(2)]
    assert_close(tb.simulate(*games[0], 43, compile=True), tb.simulate(*games[1], 43, compile=False), **CLOSE)
    assert_close(games[0][0].state_dict(), games[1][0].state_dict(), **CLOSE)


def test_blocks_read_nothing_back():
    agent, env = players("laplace", env=tb.envs.DriftingBandit)
    agent.filter.validate_args = False
    assert tb.simulate(agent.to("meta"), env.to("meta"), 2, compile=False).regret.is_meta
