"""Choose how to filter a log.

The fast scans have a hand-written way back, which gives first derivatives in reverse mode and nothing else. A plain
loop of single rounds serves whatever asks for more: forward mode, second derivatives, `vmap` and `torch.compile`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchbandit.compiling import Contents, Runner, full_precision
from torchbandit.decisions import Decisions
from torchbandit.filters import stepping
from torchbandit.filters.stepwise import scan_in_steps
from torchbandit.filters.storage import State

if TYPE_CHECKING:
    from torchbandit.filters.base import Filter

type Scan = Callable[[Filter, State, Decisions], tuple[Tensor, State]]


def scan(filter: "Filter", state: State, log: Decisions, run: Runner) -> tuple[Tensor, State]:
    """Return `log_prob` and the state after checked rounds, one or many. `state` may be overwritten."""
    log = stepping.own_features(filter, log)
    if not log.rewards.numel():
        return log.rewards.clone(), state
    with full_precision(log.rewards.device):
        if torch.compiler.is_dynamo_compiling():
            return _loop(filter, state, log)
        contents, own = Contents(filter), [*state.tensors(), log.contexts, log.rewards, log.dt]
        inputs = [x for x in (*own, *contents.tensors) if isinstance(x, Tensor)]
        differentiable, captured = torch.is_grad_enabled(), contents.captured()
        hidden = differentiable and any(x.requires_grad for x in captured)  # The way back would not know of these.
        if hidden or any(map(_is_transformed, (*inputs, log.actions, *captured))):
            with torch.enable_grad():  # With gradients off, a filter would write the results into its state.
                log_prob, state = _loop(filter, state, log)
            return (log_prob, state) if differentiable else (log_prob.clone(), state.copy())
        if not (differentiable and any(x.requires_grad for x in inputs)):
            with torch.no_grad():
                return _fastest(run, filter, state, log)
        fields, timed = len(state.tensors()), isinstance(log.dt, Tensor)

        def call(method: Scan, tensors: Sequence[Tensor]) -> list[Tensor]:
            context, reward, *rest = tensors[fields:]
            rounds = log._replace(contexts=context, rewards=reward, dt=rest.pop(0) if timed else log.dt)
            log_prob, after = method(contents.copy_with(rest), state.holding(tensors[:fields]), rounds)
            return [log_prob, *after.tensors()]

        log_prob, *after = _FastOnce.apply(partial(call, partial(_fastest, run)), partial(call, _loop), *inputs)
        return log_prob, state.holding(after)


def update(filter: "Filter", log: Decisions, run: Runner) -> Tensor:
    """Move the filter's own state through `log`. A wide one leaves no room for a copy."""
    with torch.no_grad():
        log_prob, state = scan(filter, filter.live_state, log, run)
    filter.store(state)
    return log_prob


def _is_transformed(x: Tensor) -> bool:
    return torch.func.debug_unwrap(x) is not x or forward_ad.unpack_dual(x).tangent is not None


def _loop(filter: "Filter", state: State, log: Decisions) -> tuple[Tensor, State]:
    if log.rewards.ndim == len(filter.batch_shape):
        return stepping.step(filter, state, log)
    log_probs = []
    for row in range(len(log.rewards)):
        log_prob, state = stepping.step(filter, state, log.take(row))
        log_probs.append(log_prob)
    return torch.stack(log_probs), state


def _fastest(run: Runner, filter: "Filter", state: State, log: Decisions) -> tuple[Tensor, State]:
    if log.rewards.ndim == len(filter.batch_shape):
        return _loop(filter, state, log)
    if (found := filter.scan_log(state, timed := log.with_dt(), run)) is not None:
        return found[0], State(found[1], state.clock + timed.dt.sum(0), state.seen | ~log.rewards.isnan().all(0))
    run = Runner() if stepping.crosses_gaps_in_steps(filter, log.dt) else run
    if run.enabled or torch.is_grad_enabled():
        return scan_in_steps(filter, run, state, log)
    return _loop(filter, state, log)


class _FastOnce(torch.autograd.Function):
    """Runs `fast`, whose graph gives the gradient. If that is to be differentiated in turn, `plain` gives it."""

    @staticmethod
    def forward(
        ctx: Any, fast: Callable[..., list[Tensor]], plain: Callable[..., list[Tensor]], *inputs: Tensor
    ) -> Any:
        own = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        with torch.enable_grad():
            outputs = fast(own)
        # What needs no gradient includes the filter's own buffers, which may be overwritten before the way back.
        ctx.plain, ctx.own = plain, own
        ctx.save_for_backward(*(x if x.requires_grad else None for x in (*inputs, *outputs)))
        ctx.set_materialize_grads(False)
        results = tuple(x.detach() for x in outputs)
        ctx.mark_non_differentiable(
            *(result for result, x in zip(results, outputs, strict=True) if not x.requires_grad)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        saved, own, again = ctx.saved_tensors, ctx.own, torch.is_grad_enabled()
        with full_precision(own[0].device):
            if again:
                own = [held if x is None else x.view_as(x) for x, held in zip(saved, own, strict=False)]
            outputs = ctx.plain(own) if again else saved[len(own) :]
            used = [(x, y) for x, y in zip(outputs, given, strict=True) if y is not None and x.requires_grad]
            wanted = [x for x in own if x.requires_grad]
            options = {"retain_graph": True, "create_graph": again, "allow_unused": True}
            gradients = iter(torch.autograd.grad([x for x, _ in used], wanted, [y for _, y in used], **options))
        return None, None, *(next(gradients) if x.requires_grad else None for x in own)
