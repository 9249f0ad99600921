"""The smoother against the dense joint Gaussian of every round's weights."""

import pytest
import torch
from samples import assert_equal, double, normal, random_log
from torch.testing import assert_close

import torchbandit as tb
from torchbandit.filters import smoothing

MATRIX, NOISE, EYE = double([[0.9, 0.2], [-0.1, 0.8]]), double([[0.05, 0.01], [0.01, 0.02]]), torch.eye(2).double()
MOVES = {  # Each dynamics, with its matrix and noise over one round.
    "static": (tb.Static(), EYE, 0 * EYE),
    "walk": (tb.RandomWalk(0.1), EYE, 0.1 * EYE),
    "reverting": (tb.MeanReverting(4.0), double(-0.25).exp() * EYE, -double(-0.5).expm1() * EYE),
    "linear": (tb.LinearDynamics(MATRIX, NOISE), MATRIX, NOISE),
}


def dense(matrix, noise, context, played, reward, dt):
    """Return one arm's means and deviations `[T, 2]`, and its log evidence, from one joint Gaussian."""
    times = (dt.cumsum(0) - dt).long().tolist()
    marginals = [EYE]
    for _ in range(times[-1]):
        marginals.append(matrix @ marginals[-1] @ matrix.T + noise)

    def block(s, t):
        return torch.matrix_power(matrix, s - t) @ marginals[t] if s >= t else block(t, s).T

    joint = torch.cat([torch.cat([block(s, t) for t in times], 1) for s in times])
    seen = played & ~reward.isnan()
    design = torch.block_diag(*context.unsqueeze(1))[seen]
    total = design @ joint @ design.T + 0.5 * torch.eye(int(seen.sum()))
    gain = torch.linalg.solve(total, design @ joint).T
    evidence = torch.distributions.MultivariateNormal(0 * reward[seen], total).log_prob(reward[seen])
    return (gain @ reward[seen]).view(-1, 2), (joint - gain @ design @ joint).diagonal().sqrt().view(-1, 2), evidence


def uneven_log(belief):
    context, action, reward = random_log(belief, 14, missing=0.2)
    return context, action, reward + normal(*reward.shape, seed=1), (normal(*reward.shape, seed=2).abs() * 1.5).floor()


@pytest.mark.parametrize("held", [1, 1 << 28], ids=["filtered again", "held"])
@pytest.mark.parametrize("move", MOVES)
def test_normal_rewards_give_the_dense_joint_gaussian(move, held, monkeypatch):
    monkeypatch.setattr(smoothing, "_BYTES_HELD", held)
    belief = tb.LaplaceFilter(2, 2, dynamics=MOVES[move][0], likelihood=tb.Normal(0.5), batch_shape=(3,))
    log, before = uneven_log(belief), belief.state
    found = belief.smooth(*log)
    for replica, arm in (0, 0), (2, 1):
        context, action, reward, dt = (x[:, replica] for x in log)
        expected = dense(*MOVES[move][1:], context, action == arm, reward, dt)[:2]
        assert_close((found.mean[:, replica, arm], found.stddev[:, replica, arm]), expected)
    assert_equal(belief.state, before)


def test_the_adaptive_filter_weighs_its_members_by_the_whole_log():
    belief = tb.AdaptiveFilter(1, 2, drift_rates=[0, 0.1], memory=1e12, likelihood=tb.Normal(0.5), prior_variance=1.0)
    context, action, reward, dt = log = uneven_log(belief)
    members = [dense(*MOVES[move][1:], context, action == 0, reward, dt) for move in ("static", "walk")]
    means, _, evidence = map(torch.stack, zip(*members, strict=True))
    assert_close(belief.smooth(*log).mean[:, 0], means.movedim(0, -1) @ evidence.softmax(0))


def test_the_default_filter_places_a_jump_in_one_arms_clicks():
    rows = torch.arange(600)
    action, chance = rows % 2, torch.where((rows % 2 == 1) & (rows >= 360), 0.85, 0.15)
    reward = (tb.Noise.seeded(0).uniform((600,)) < chance).double()
    level = tb.AdaptiveFilter(2, 1).smooth(torch.ones(600, 1), action, reward).mean[..., 0]
    assert (level[:, 0] < 0).all() and abs(int((level[:, 1] < 0).sum()) - 360) <= 12


@pytest.mark.parametrize("likelihood", [tb.Logistic(), tb.Softmax(3)])
def test_the_last_round_is_the_filters_own_belief(likelihood):
    belief = tb.MomentFilter(2, 2, dynamics=tb.Discount(0.1), likelihood=likelihood)
    log = *random_log(belief, 5), double([1, 1, 2, 1, 0])
    found = belief.smooth(*log)
    belief.update(*log)
    assert_close(found.mean[-1], belief.mean)
    assert_close(found.stddev[-1].flatten(1) ** 2, belief.covariance.diagonal(0, 1, 2))


def test_particles_have_no_smoother():
    with pytest.raises(NotImplementedError, match="ParticleFilter has no smoother"):
        (belief := tb.ParticleFilter(2, 2, num_particles=4)).smooth(*random_log(belief, 2))
