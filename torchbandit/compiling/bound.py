"""A way to make one call on one module's tensors, which serves until something that the call reads is changed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchbandit.compiling import store
from torchbandit.compiling.contents import Contents
from torchbandit.compiling.graphs import Function, Traced
from torchbandit.compiling.replay import Replay
from torchbandit.compiling.tape import Tape
from torchbandit.compiling.watching import Watch


class Bound:
    """`replay(times)` repeats the call on `slots`, its own copies of the arguments, and returns the outputs."""

    replay: Callable[[int], Sequence[Tensor]] | None = None
    slots: Sequence[Tensor] = ()
    watch = Watch(())

    def __init__(self, contents: Contents) -> None:
        # `setting.data = ...` moves a tensor. A filter's state is only ever overwritten.
        pairs = zip(contents.tensor_slots, contents.tensors, strict=True)
        self.contents = contents
        self.movable = [x for (_, name), x in pairs if x.numel() and not name.startswith("state_")]
        self.addresses = list(map(Tensor.data_ptr, self.movable))

    def unchanged(self) -> bool:
        same = self.contents.unchanged() and self.addresses == list(map(Tensor.data_ptr, self.movable))
        return same and (not self.watch.reads or self.watch.unchanged())

    def load(self, args: Sequence[Any]) -> list[Tensor]:
        """Copy the tensors among `args` into the slots, and return them."""
        tensors = [x for x in args if isinstance(x, Tensor)]
        for slot, given in zip(self.slots, tensors, strict=True):
            slot.copy_(given.detach() if given.requires_grad else given)
        return tensors

    def load_alike(self, args: Sequence[Any]) -> bool:
        """`load` them if each is a CPU tensor with its slot's shape and kind of number, and say whether they were."""
        for slot, x in zip(self.slots, args, strict=True):
            alike = type(x) is Tensor and x.is_cpu and x.shape == slot.shape and not x.requires_grad
            if not (alike and (x.dtype == slot.dtype or (x.is_floating_point() and slot.is_floating_point()))):
                return False
            slot.copy_(x)
        return True

    def make_slots(self, args: Sequence[Any]) -> None:
        with torch.inference_mode(False):  # They will be written to in any mode.
            self.slots = [x.new_zeros(x.shape) for x in args if isinstance(x, Tensor)]


class Compiled(Bound):
    def __init__(self, contents: Contents, traced: Traced) -> None:
        super().__init__(contents)
        self.graph, self.constants, self.watch = traced

    def inputs(self, args: Sequence[Any]) -> list[Tensor]:
        return [*self.contents.tensors, *(x.contiguous() for x in args if isinstance(x, Tensor)), *self.constants]

    def prepare_replay(self, args: Sequence[Any]) -> None:
        if self.replay is None:
            self.make_slots(args)
            self.replay = Replay(self.graph, self.inputs(self.slots))


class Taped(Bound):
    """It has no `replay` if the module holds a user's code, or is not on the CPU."""

    def __init__(self, contents: Contents, function: Function, args: Sequence[Any]) -> None:
        super().__init__(contents)
        on_cpu = all(x.is_cpu for x in (*contents.tensors, *args) if isinstance(x, Tensor))
        if on_cpu and not contents.description(function, *args)[1] and not store.patched():
            self.make_slots(args)
            slots = iter(self.slots)
            own = [next(slots) if isinstance(x, Tensor) else x for x in args]
            self.replay = Tape(partial(function, contents.copy_with(contents.tensors), *own))
