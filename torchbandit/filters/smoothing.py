"""Fixed-interval smoothing: the belief at each round, given the whole log."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchbandit import checks
from torchbandit.compiling import Runner, full_precision
from torchbandit.decisions import Decisions
from torchbandit.filters import scanning, stepping
from torchbandit.filters.storage import Belief, State
from torchbandit.functional.linalg import identity_like, matvec, symmetrise

if TYPE_CHECKING:
    from torchbandit.filters.base import Filter

_BYTES_HELD = 1 << 28  # With more filtered beliefs than fit in this, the way back filters each stretch again.


class Smoothed(NamedTuple):
    """Each round's weights given the whole log: `[T, *batch, A, d]`, or `[T, *batch, A, C, d]` for categories."""

    mean: Tensor
    stddev: Tensor


def smooth(filter: "Filter", log: Decisions) -> Smoothed:
    """Smooth a checked log, from the prior."""
    if log.rewards.ndim == len(filter.batch_shape):
        raise ValueError("the log must have an axis of rounds in front")
    shape = (2, len(log.rewards), *filter.batch_shape, filter.weight_sets, filter.size)
    checks.check_memory("the smoothed weights", math.prod(shape) * filter.arms.element_size(), filter.arms.device)
    found = filter.arms.new_empty(shape)
    for row, belief in smoothed_beliefs(filter, log):
        loc, cov = filter.moments(belief)
        found[0, row], found[1, row] = loc.movedim((0, 1), (-2, -1)), cov.diagonal(0, 1, 2).movedim(0, -2).relu().sqrt()
    return Smoothed(*found.unflatten(-1, filter.weights_shape))


@torch.no_grad()
def smoothed_beliefs(filter: "Filter", log: Decisions) -> Iterator[tuple[int, Belief]]:
    """Yield `(row, belief)` for each row of a checked log, from the last to the first.

    The cost is linear in the rows, and the memory grows at most as their square root.
    """
    log, rows = stepping.own_features(filter, log).with_dt(), range(len(log.rewards))
    state, forward = filter.prior_state().copy(), partial(_forward, filter, log, Runner())
    length = max(math.isqrt(len(rows)), _BYTES_HELD // (2 * sum(x.nbytes for x in state.tensors())), 1)
    stretches, starts, later = [rows[first : first + length] for first in range(0, len(rows), length)], [state], None
    for stretch in stretches[:-1]:
        for row in stretch:
            state = forward(state, row)[1]
        starts.append(state)
    for stretch, state in reversed(list(zip(stretches, starts, strict=False))):
        steps = []
        for row in stretch:
            filtered, state = forward(state, row)
            steps.append((row, filtered, state))
        for row, filtered, predicted in reversed(steps):
            with full_precision(filter.arms.device):
                later = filter.retrodict(filtered, predicted, later)
            yield row, later


def _forward(filter: "Filter", log: Decisions, run: Runner, state: State, row: int) -> tuple[State, State]:
    """Return the state after this row's reward, and after its time."""
    one = log.take(row)
    filtered = scanning.scan(filter, state.copy(), one._replace(dt=torch.zeros_like(one.dt)), run)[1]
    with full_precision(filter.arms.device):
        return filtered, stepping.predict(filter, filtered.copy(), one.dt)


def rauch_tung_striebel(filter: "Filter", filtered: State, predicted: State, later: Belief | None) -> Belief:
    """`Filter.retrodict` for a belief with the fields `loc` and `cov`. Its other fields are those at the log's end."""
    if later is None:
        return filtered.belief
    now, ahead = filtered.belief, predicted.belief
    moved = _moved(filter, now.cov, predicted.clock - filtered.clock, filtered.clock)
    # The gain is found less the identity, so that it is exact where the weights stand still.
    eye = identity_like(ahead.cov)
    regular = ahead.cov + eye * (torch.finfo(eye.dtype).eps * ahead.cov + torch.finfo(eye.dtype).tiny)
    matrices = (x.movedim((1, 2), (-2, -1)) for x in (regular, moved - ahead.cov))
    gain = torch.linalg.solve_ex(*matrices).result.movedim((-1, -2), (1, 2)) + eye
    change = torch.einsum("aij...,ajk...,alk...->ail...", gain, later.cov - ahead.cov, gain)
    return later._replace(loc=now.loc + matvec(gain, later.loc - ahead.loc), cov=now.cov + symmetrise(change))


def _moved(filter: "Filter", cov: Tensor, dt: Tensor, clock: Tensor) -> Tensor:
    """Return the covariance of the weights after `dt` with those before it."""
    dynamics = filter.dynamics
    if dynamics.additive or not dynamics.moves_weights:
        return cov
    if not dynamics.whole_rounds:
        return dynamics.transition(dt, clock).linear(cov)
    for done in range(round(float(dt.max()))):
        cov = torch.where(dt > done + 0.5, dynamics.transition(1.0, clock + done).linear(cov), cov)
    return cov
