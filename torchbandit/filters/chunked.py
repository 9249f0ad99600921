"""Filter a whole log in chunks: sort its rows by arm, and run the arms side by side."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbandit.compiling import Runner
from torchbandit.decisions import Decisions
from torchbandit.functional import chunk
from torchbandit.functional.chunk import RowLoop
from torchbandit.functional.linalg import SMALL, WIDE, add_to_diagonal, identity_like, is_eager_inference, spread_over
from torchbandit.likelihoods import Likelihood

ROWS = 32


class Plan(NamedTuple):
    """Where each row goes. Each replica ranks its arms by row count, and a chunk holds only ranks with rows left."""

    arms: Tensor  # [W, B]: the arm at each rank
    source: Tensor  # [sum(widths), B, K]: the row in each slot, or T for padding
    previous: Tensor  # like `source`: the same arm's last row before the chunk, or 0
    last: Tensor  # [A, B]: each arm's last row, or 0
    widths: list[int]
    lengths: list[int]


def _plan(action: Tensor, num_arms: int, rows: int, few_widths: bool, trim: bool) -> Plan:
    """Plan for `action [T, B]`, in which unobserved rows have the action `num_arms`. `trim` allows short chunks."""
    (length, replicas), device = action.shape, action.device
    order = action.argsort(dim=0, stable=True)
    counts = action.new_zeros(num_arms + 1, replicas).scatter_add(0, action, torch.ones_like(action))[:-1]
    starts = counts.cumsum(0) - counts
    last = torch.where(counts > 0, order.gather(0, (starts + counts - 1).clamp(min=0)), 0)
    counts, arms = counts.sort(dim=0, descending=True, stable=True)
    most = counts.amax(1).cpu()
    size = int(most[0].clamp(1, rows)) if trim and not few_widths else rows
    firsts = torch.arange(0, max(int(most[0]), 1), size, device="cpu")
    widths = (num_arms - torch.searchsorted(most.flip(0), firsts, right=True)).clamp(min=1)
    if few_widths:  # Each width is compiled, and a few idle lanes cost nothing.
        widths = (8 ** widths.clamp(min=16 // replicas).log2().div(3).ceil().long()).clamp(max=num_arms)
    earlier = (widths.cumsum(0) - widths).repeat_interleave(widths)
    rank = (torch.arange(len(earlier), device="cpu") - earlier).to(device)
    place = spread_over(firsts.repeat_interleave(widths).to(device), 2) + torch.arange(-1, size, device=device)
    count, start = counts[rank].unsqueeze(-1), starts.gather(0, arms)[rank].unsqueeze(-1)
    held = torch.minimum(place, count - 1)
    row = order[(start + held).clamp(min=0), torch.arange(replicas, device=device).unsqueeze(-1)]
    source = torch.where(place < count, row, length)[..., 1:]
    previous = torch.where(held >= 0, row, 0)
    return Plan(arms[: widths[0]], source, previous, last, widths.tolist(), (most[0] - firsts).clamp(max=size).tolist())


def scan_in_chunks(
    run: Runner,
    likelihood: Likelihood,
    rule: str,
    belief: tuple[Tensor, Tensor],
    log: Decisions,
    drift: Tensor,
    *,
    offset: Tensor | None = None,
    readout: str = "log_predictive",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `log_prob [T, *batch]` and the final `loc` and `cov`.

    `drift [T, *batch]` is the variance added after each row, in float64. `rule` names the likelihood's update method.
    `offset [T, *batch]` is added to each row's activation. `readout` names the likelihood's method that gives the first
    result, from each row's activation and reward. That result may have one more axis, which stays last.
    With gradients off, a wide `cov` is overwritten.
    """
    (loc, cov), context, action, reward = belief, log.contexts, log.actions, log.rewards
    (num_arms, dim, *batch), length = loc.shape, len(reward)
    reward = reward.reshape(length, -1)
    in_place = dim >= WIDE and is_eager_inference(cov) and cov.movedim((1, 2), (-2, -1)).is_contiguous()
    # A row costs each lane the square of the chunk's length. With many narrow lanes, that outweighs the eager calls.
    size = ROWS // 4 if reward.shape[1] >= 128 and dim <= SMALL and not run.enabled else ROWS
    played = torch.where(reward.isnan(), num_arms, action.reshape(length, -1))
    plan = _plan(played, num_arms, size, run.enabled, in_place)
    replica = torch.arange(reward.shape[1], device=loc.device)
    filled = plan.source < length
    slots = plan.source.clamp(max=length - 1) * len(replica) + replica.unsqueeze(-1)

    def by_chunk(packed: Tensor) -> tuple[Tensor, ...]:
        return packed.view(-1, *batch, *packed.shape[2:]).split(plan.widths)

    # A padding row has no features, so it changes nothing.
    contexts = context.reshape(-1, dim).index_select(0, slots.flatten()).view(*slots.shape, dim) * filled.unsqueeze(-1)
    rewards = torch.where(filled, reward.flatten()[slots], 1.0)
    offsets = None if offset is None else by_chunk(offset.flatten()[slots])
    clock = torch.cat([drift.new_zeros(1, len(replica)), drift.reshape(length, -1).cumsum(0)])
    times = clock[plan.previous, replica.unsqueeze(-1)]
    drifts = (times[..., 1:] - times[..., :1]).to(loc.dtype)

    loc, cov = loc.reshape(num_arms, dim, -1).movedim(-1, 1), cov.reshape(num_arms, dim, dim, -1).movedim(-1, 1)
    carried = (loc,) if in_place else (loc, cov)
    active = [x[plan.arms, replica].view(-1, *batch, *x.shape[2:]) for x in carried]
    finished, log_probs = [], list[Tensor]()
    for steps, x, y, added in zip(plan.lengths, by_chunk(contexts), by_chunk(rewards), by_chunk(drifts), strict=True):
        if len(x) < len(active[0]):
            finished.append([part[len(x) :] for part in active])
            active = [part[: len(x)] for part in active]
        y = y.movedim(-1, 0).contiguous()
        if in_place:
            held = chunk.InPlace(cov.view(-1, dim, dim), (plan.arms[: len(x)] * len(replica) + replica).flatten())
            gains, columns, mean = chunk.open_chunk(active[0], held.product(x), x, added)
        else:
            gains, columns, mean = run(_open, likelihood, *active, x, added)
        mean = mean if offsets is None else mean + offsets[len(log_probs)].movedim(-1, 0)
        rows = RowLoop(*_observe_rows(run, likelihood, rule, steps, columns, mean, y))
        if in_place:
            active[0], gains = chunk.close_chunk(active[0], gains, rows)
            held.shrink(gains, added, rows.shrink)
            log_prob = _read_out(likelihood, readout, rows, y)
        else:
            *active, log_prob = run(_close, likelihood, readout, *active, gains, added, y, *rows)
        log_probs.append(log_prob)

    loc, *copied = (
        whole.index_put((plan.arms, replica), torch.cat(parts).view(-1, *whole.shape[1:])).movedim(1, -1)
        for whole, *parts in zip(carried, active, *reversed(finished), strict=True)
    )
    since = (clock[-1] - clock.gather(0, plan.last)).to(cov.dtype)
    if in_place:
        cov = add_to_diagonal(belief[1], since.view(num_arms, *batch))
    else:
        cov = (copied[0] + since[:, None, None] * identity_like(copied[0])).reshape(belief[1].shape)
    found = torch.cat(log_probs)
    extra, places = found.shape[len(batch) + 2 :], (plan.source, replica.unsqueeze(-1))
    found = reward.new_zeros(length + 1, len(replica), *extra).index_put(places, found.view(*slots.shape, *extra))
    return found[:-1].view(length, *batch, *extra), loc.reshape(belief[0].shape), cov


def _open(_: Likelihood, loc: Tensor, cov: Tensor, context: Tensor, drift: Tensor) -> tuple[Tensor, ...]:
    return chunk.open_chunk(loc, context @ cov, context, drift)


def _close(likelihood: Likelihood, readout: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    loc, cov, gains, drift, reward, *rows = tensors
    seen = RowLoop(*rows)
    loc, gains = chunk.close_chunk(loc, gains, seen)
    return loc, chunk.shrunk(cov, gains, drift, seen.shrink), _read_out(likelihood, readout, seen, reward)


def _read_out(likelihood: Likelihood, readout: str, rows: RowLoop, reward: Tensor) -> Tensor:
    return getattr(likelihood, readout)(rows.mean, chunk.variances(rows.columns), reward).movedim(0, reward.ndim - 1)


def _observe(likelihood: Likelihood, rule: str, row: Tensor, reward: Tensor, *rows: Tensor) -> tuple[()]:
    chunk.observe_row(getattr(likelihood, rule), row, RowLoop(*rows), reward)
    return ()


def _slopes(likelihood: Likelihood, rule: str, reward: Tensor, *rows: Tensor) -> tuple[Tensor]:
    return (chunk.site_slopes(getattr(likelihood, rule), RowLoop(*rows), reward),)


def _unobserve(_: torch.nn.Module, row: Tensor, slopes: Tensor, *both: Tensor) -> tuple[()]:
    chunk.unobserve_row(row, RowLoop(*both[:4]), slopes, RowLoop(*both[4:]))
    return ()


def _fresh(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _observe_rows(
    run: Runner, likelihood: Likelihood, rule: str, steps: int, columns: Tensor, mean: Tensor, reward: Tensor
) -> tuple[Tensor, ...]:
    """Run the row loop with no graph, and then attach its gradient."""
    with torch.no_grad():
        rows = RowLoop(_fresh(columns), _fresh(mean), mean.new_zeros(mean.shape), mean.new_zeros(mean.shape))
        row = torch.zeros(1, dtype=torch.int64, device=mean.device)
        run.repeat(steps, _observe, likelihood, rule, row, reward.detach(), *rows)
    direct = reward.requires_grad or any(x.requires_grad for x in likelihood.parameters())
    if not (torch.is_grad_enabled() and (direct or columns.requires_grad or mean.requires_grad)):
        return rows
    with torch.no_grad():
        (slopes,) = run(_slopes, likelihood, rule, reward.detach(), *rows)
    site = getattr(likelihood, rule)(rows.mean, chunk.variances(rows.columns), reward) if direct else (None, None)
    return _WithGradient.apply(columns, mean, *site, run, steps, slopes, rows)


class _WithGradient(torch.autograd.Function):
    """Gives the loop's result a gradient. The loop back is linear, and needs no likelihood: only its `slopes`."""

    NO_MODULE = torch.nn.Module()

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.run, ctx.steps, slopes, rows = inputs[4:]
        ctx.save_for_backward(slopes, *rows)
        return tuple(x.view_as(x) for x in rows)

    @staticmethod
    def backward(ctx: Any, *outside: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [_fresh(x) for x in outside]
        row = torch.full((1,), ctx.steps - 1, device=gradients[0].device)
        ctx.run.repeat(ctx.steps, _unobserve, _WithGradient.NO_MODULE, row, *ctx.saved_tensors, *gradients)
        return *(x if needed else None for x, needed in zip(gradients, ctx.needs_input_grad, strict=False)), *[None] * 4
