"""Filter a log one round at a time, in place, for any filter and dynamics.

The loop keeps no autograd graph. It saves the state once a segment. The way back replays each segment and pulls the
gradient through one round at a time, so memory is small, and each direction is one compiled round called many times.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchbandit.compiling import Contents, Runner
from torchbandit.decisions import Decisions
from torchbandit.filters import stepping
from torchbandit.filters.storage import State, overwrite

if TYPE_CHECKING:
    from torchbandit.filters.base import Filter

SEGMENT = 32


def _buffers(tensors: Sequence[Tensor], *leading: int) -> nn.Module:
    """Hold zeros laid out like each of `tensors`, which are dense, behind an optional leading axis."""
    holder = nn.Module()
    for index, x in enumerate(tensors):
        strides = (*(x.numel() for _ in leading), *x.stride())
        holder.register_buffer(str(index), x.new_empty_strided((*leading, *x.shape), strides).zero_())
    return holder


def _held(holder: nn.Module) -> list[Tensor]:
    return list(holder.buffers())


def _copy(into: Sequence[Tensor], values: Sequence[Tensor], rows: Any = ...) -> None:
    for held, value in zip(into, values, strict=True):
        if value is not held:
            held[rows] = value


def _step(filter: "Filter", columns: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    one = Decisions(columns[0], columns[1], columns[2], dt=columns[3] if len(columns) > 3 else 1.0)
    log_prob, after = stepping.step(filter, filter.live_state.holding(state), one)
    return [log_prob, *after.tensors()]


class _Segment(nn.Module):
    """Room for one segment's rounds, states and gradients. Its size is fixed, so a log's length shapes no graph.

    `columns` are the context, action and reward, and `dt` if it varies. `wanted` says which columns, state fields and
    tensors of the filter, in that order, need a gradient.
    """

    row: Tensor
    log_prob: Tensor

    def __init__(self, filter: "Filter", columns: Sequence[Tensor], state: Sequence[Tensor], wanted: tuple[bool, ...]):
        super().__init__()
        one = [x.new_empty(x.shape[1:]) for x in columns]
        self.filter, self.wanted = filter, wanted
        self.columns, self.state = _buffers(one, SEGMENT), _buffers(state)
        self.register_buffer("row", one[1].new_zeros(1))
        self.register_buffer("log_prob", one[2].new_zeros(SEGMENT, *one[2].shape))
        if any(wanted):
            self.history = _buffers(state, SEGMENT)
            self.column_gradients = _buffers(self._wanted(one), SEGMENT)
            self.carried_gradients = _buffers(self._wanted([*one, *state, *Contents(filter).tensors], len(one)))

    def _wanted(self, tensors: Sequence[Tensor], start: int = 0) -> list[Tensor]:
        return [x for x, wanted in list(zip(tensors, self.wanted, strict=False))[start:] if wanted]

    def load(self, columns: Sequence[Tensor], first: int) -> int:
        """Take in the segment that starts at round `first`, and return its length."""
        length = min(SEGMENT, len(columns[0]) - first)
        _copy(_held(self.columns), [x[first : first + length] for x in columns], slice(length))
        self.row.zero_()
        return length

    def _read(self, holder: nn.Module) -> list[Tensor]:
        return [x.index_select(0, self.row)[0] for x in _held(holder)]

    def _write(self, into: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for held, value in zip(into, values, strict=True):
            held.index_put_((self.row,), value.unsqueeze(0))

    def _advance(self) -> Tensor:
        log_prob, *state = _step(self.filter, self._read(self.columns), _held(self.state))
        _copy(_held(self.state), state)
        return log_prob

    def go_forward(self) -> tuple[()]:
        self._write([self.log_prob], [self._advance()])
        self.row.add_(1)
        return ()

    def go_again(self) -> tuple[()]:
        """Go forward, noting the states for the way back. The compiler drops the work on the log probability."""
        self._write(_held(self.history), _held(self.state))
        self._advance()
        self.row.add_(1)
        return ()

    def go_back(self) -> tuple[()]:
        """Pull the gradient through the row before `row`. Here `log_prob` holds the gradient that it was given."""
        self.row.sub_(1)
        contents, columns, before = Contents(self.filter), self._read(self.columns), self._read(self.history)
        inputs, fields = [*columns, *before, *contents.tensors], slice(len(columns), len(columns) + len(before))

        def step(*varied: Tensor) -> list[Tensor]:
            given = iter(varied)
            tensors = [next(given) if wanted else x for x, wanted in zip(inputs, self.wanted, strict=True)]
            log_prob, *after = _step(
                contents.copy_with(tensors[fields.stop :]), tensors[: fields.start], tensors[fields]
            )
            return [log_prob, *self._wanted([*columns, *after], len(columns))]

        outputs, pull_back = torch.func.vjp(step, *self._wanted(inputs))[:2]
        rows, carried, moved = _held(self.column_gradients), _held(self.carried_gradients), len(outputs) - 1
        gradients = pull_back([self.log_prob.index_select(0, self.row)[0], *carried[:moved]])
        self._write(rows, gradients[: len(rows)])
        gradients = [x.clone() for x in gradients[len(rows) :]]  # One may be a view of what is about to be overwritten.
        _copy(carried[:moved], gradients[:moved])
        for total, gradient in zip(carried[moved:], gradients[moved:], strict=True):
            total.add_(gradient)
        return ()


def _segment(
    run: Runner, filter: "Filter", columns: Sequence[Tensor], state: Sequence[Tensor], wanted: tuple[bool, ...]
) -> _Segment:
    """Return a clean segment. A compiled one is kept with its own copy of the settings, so it is captured only once."""
    if not run.enabled:
        return _Segment(filter, columns, state, wanted)
    contents = Contents(filter)
    names = (name for _, name in contents.tensor_slots)
    settings = [
        x.new_empty(0) if name in filter.state_names else x for name, x in zip(names, contents.tensors, strict=True)
    ]
    key = contents.description(wanted, *(x.new_empty(x.shape[1:]) for x in columns), *state)[0]
    own = partial(_Segment, columns=columns, state=state, wanted=wanted)
    segment = run.keep(any(wanted), key, lambda: own(contents.copy_with([x.detach().clone() for x in settings])))
    overwrite(Contents(segment.filter).tensors, settings)
    for gradient in _held(segment.carried_gradients) if any(wanted) else ():
        gradient.zero_()
    return segment


def scan_in_steps(filter: "Filter", run: Runner, state: State, log: Decisions) -> tuple[Tensor, State]:
    """Return `log_prob [T, *batch]` and the final state, for a `log` with no arm features."""
    columns, fields = [x for x in stepping.columns(log) if isinstance(x, Tensor)], state.tensors()
    tensors = [*columns, *fields, *Contents(filter).tensors]
    wanted = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
    # Whatever needs a gradient reaches later rounds through the state.
    wanted[len(columns) : len(columns) + len(fields)] = [any(wanted) and x.is_floating_point() for x in fields]
    log_prob, *fields = _Steps.apply((filter, run, len(columns), tuple(wanted)), *tensors)
    return log_prob, state.holding(fields)


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setup: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        filter, run, count, wanted = setup
        columns, start = tensors[:count], tensors[count : count + len(filter.state_names)]
        segment = _segment(run, filter, columns, start, ())
        go_forward = run.replayable(_Segment.go_forward, segment)
        state, log_prob = _held(segment.state), torch.empty_like(columns[2], memory_format=torch.contiguous_format)
        _copy(state, start)
        ctx.setup, ctx.starts = setup, []
        for first in range(0, len(log_prob), SEGMENT):
            if any(wanted):
                ctx.starts.append((first, [x.clone() for x in state]))
            go_forward(length := segment.load(columns, first))
            log_prob[first : first + length] = segment.log_prob[:length]
        ctx.save_for_backward(*columns)
        return log_prob, *(x.clone() for x in state)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.setup[1].lock:
            return _Steps.pull_back(ctx, *gradients)

    @staticmethod
    def pull_back(ctx: Any, given: Tensor, *state_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (filter, run, count, wanted), columns = ctx.setup, ctx.saved_tensors
        segment = _segment(run, filter, columns, ctx.starts[0][1], wanted)
        go_again, go_back = (run.replayable(x, segment) for x in (_Segment.go_again, _Segment.go_back))
        carried, last = _held(segment.carried_gradients), segment._wanted([*columns, *state_gradients], count)
        _copy(carried[: len(last)], last)
        by_round = [torch.empty_like(x) for x in segment._wanted(columns)]
        for first, state in reversed(ctx.starts):
            _copy(_held(segment.state), state)
            go_again(length := segment.load(columns, first))
            segment.log_prob[:length] = given[first : first + length]
            go_back(length)
            _copy(by_round, [x[:length] for x in _held(segment.column_gradients)], slice(first, first + length))
        gradients = iter([*by_round, *(x.clone() for x in carried)])
        return None, *(next(gradients) if each else None for each in wanted)
