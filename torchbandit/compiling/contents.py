"""What a module holds, seen as a graph's inputs and as the key under which that graph is kept."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import getitem, is_
from typing import Any

from torch import Tensor, nn

_NOT_CONTENTS = frozenset(vars(nn.Module())) - {"training"} | {"_run"}


class Contents:
    """The tensors that a module holds right now, and a description of everything else in it."""

    def __init__(self, module: nn.Module) -> None:
        slots: list[tuple[Any, str]] = []
        for part in module.modules():
            slots += [(held, name) for held in (part._parameters, part._buffers, part._modules) for name in held]
            slots += [(vars(part), name) for name in vars(part) if name not in _NOT_CONTENTS]
        self.holders, self.names = [held for held, _ in slots], [name for _, name in slots]
        self.values = list(map(getitem, self.holders, self.names))
        self.tensor_slots = [(held, name) for held, name in slots if isinstance(held[name], Tensor)]
        self.tensors = [held[name] for held, name in self.tensor_slots]
        self.parameters = [x for x in self.tensors if isinstance(x, nn.Parameter)]  # Their `data` can be swapped.
        self.addresses = [x.data_ptr() for x in self.parameters]

    def unchanged(self) -> bool:
        """Say whether nothing has been assigned since. Writing into a tensor is not a change."""
        return all(map(is_, map(getitem, self.holders, self.names), self.values)) and (
            not self.parameters or self.addresses == [x.data_ptr() for x in self.parameters]
        )

    def description(self) -> Hashable:
        return tuple(zip(self.names, map(_describe, self.values), strict=True))

    @contextmanager
    def replaced(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put `tensors` in the module for a while."""
        before = [held[name] for held, name in self.tensor_slots]
        try:
            for (held, name), tensor in zip(self.tensor_slots, tensors, strict=True):
                held[name] = tensor
            yield
        finally:
            for (held, name), tensor in zip(self.tensor_slots, before, strict=True):
                held[name] = tensor


def _describe(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if isinstance(value, nn.Module):
        return type(value)
    return value if callable(value) and isinstance(value, Hashable) else repr(value)
