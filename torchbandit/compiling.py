"""Run a function of a module as one Inductor graph.

`torch.compile` checks its guards on every call, which costs more than a whole round of a small bandit. So the
function is traced once, with the module's tensors as inputs, and handed straight to the same compiler. Modules of
the same structure share a graph, whatever their seeds and settings.
"""

import math
import os
import shutil
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor, nn

from torchbandit.functional.links import mills_excess

_OPTIONS = {
    "unroll_reductions_threshold": 17,  # Sums over a few features or arms then fuse with their neighbours.
    "realize_opcount_threshold": 8,  # Tracing a long inlined chain takes exponential time. The pieces fuse again.
    "cpp.enable_floating_point_contract_flag": "fast",
    "size_asserts": False,  # The cache's key already holds every shape.
}
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_graphs: dict[Hashable, Callable[..., Any]] = {}


def compiler_available() -> bool:
    """Say whether Inductor will find a C++ compiler."""
    return any(
        shutil.which(name) for name in ([os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"])
    )


class Contents:
    """The tensors that a module holds right now, and a description of everything else in it."""

    def __init__(self, module: nn.Module) -> None:
        slots: list[tuple[Any, str]] = []
        for part in module.modules():
            slots += [(held, name) for held in (part._parameters, part._buffers, part._modules) for name in held]
            slots += [(vars(part), name) for name in vars(part) if name not in _MODULE_INTERNALS]
        slots = [(held, name) for held, name in slots if not isinstance(held[name], Runner)]
        self.holders, self.names = [held for held, _ in slots], [name for _, name in slots]
        self.values = list(map(getitem, self.holders, self.names))
        self.tensor_slots = [(held, name) for held, name in slots if isinstance(held[name], Tensor)]
        self.tensors = [held[name] for held, name in self.tensor_slots]

    def unchanged(self) -> bool:
        """Say whether nothing has been assigned since. Writing into a tensor is not a change."""
        return all(map(is_, map(getitem, self.holders, self.names), self.values))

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


def _describe(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if isinstance(value, nn.Module):
        return type(value)
    return value if callable(value) and isinstance(value, Hashable) else repr(value)


class Runner:
    """Calls `function(module, *args)`, through a compiled graph once it is enabled.

    Arguments are tensors or hashable constants. The function returns a flat tuple of tensors. It may write into
    tensors, but not rebind the module's attributes.
    """

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._bound: dict[Hashable, tuple[Contents, Callable[..., Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.enabled,)

    def enable(self) -> None:
        self.enabled = compiler_available()
        if not self.enabled:
            warnings.warn("no C++ compiler was found, so torchbandit runs eagerly", stacklevel=3)

    def __call__(self, function: Callable[..., Any], module: nn.Module, *args: Any) -> Any:
        return self.bind(function, module, *args)() if self.enabled else function(module, *args)

    def bind(self, function: Callable[..., Any], module: nn.Module, *args: Any) -> Callable[[], Any]:
        """Return the call, ready to be repeated for as long as nothing in the module is reassigned."""
        if not self.enabled:
            return partial(function, module, *args)
        tensors = [x.contiguous() for x in args if isinstance(x, Tensor)]
        kinds = [(x.shape, x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else x for x in args]
        key = (function, torch.is_grad_enabled(), *kinds)
        contents, graph = self._bound.get((id(module), key), (None, None))
        if contents is None or graph is None or not contents.unchanged():
            contents = Contents(module)
            shared = (key, type(module), contents.description(), torch.get_num_threads())
            graph = _graphs[shared] = _graphs.get(shared) or _compile(function, module, contents, args)
            self._bound[id(module), key] = contents, graph
        return partial(graph, *contents.tensors, *tensors)


def _log_ndtr(z: Tensor) -> Tensor:
    """Stand in for `torch.special.log_ndtr`, which the compiler can neither fuse nor vectorise."""
    edge = 30.0 if z.dtype == torch.float64 else 10.0
    tail, t = 0.5 * torch.erfc(torch.where(z > 0, z, -z).clamp(max=edge) * 0.5**0.5), (-z).clamp(min=edge)
    far = -0.5 * t * t - torch.log((t + mills_excess(t)) * math.sqrt(2 * math.pi))
    return torch.where(z < -edge, far, torch.where(z > 0, torch.log1p(-tail), tail.log()))


def _compile(
    function: Callable[..., Any], module: nn.Module, contents: Contents, args: Sequence[Any]
) -> Callable[..., Any]:
    import torch._functorch.config
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    held = len(contents.tensors)

    def flat(*tensors: Tensor) -> Any:
        given = iter(tensors[held:])
        with contents.replaced(tensors[:held]):
            return function(module, *(next(given) if isinstance(x, Tensor) else x for x in args))

    # Fresh examples, because the graph would otherwise assume that tensors which alias now always will.
    examples = [
        torch.empty_like(x).requires_grad_(x.requires_grad and torch.is_grad_enabled())
        for x in (*contents.tensors, *(x.contiguous() for x in args if isinstance(x, Tensor)))
    ]
    decompositions = {torch.ops.aten.special_log_ndtr.default: _log_ndtr}
    with torch._functorch.config.patch(donated_buffer=False):  # Donation would forbid `retain_graph`.
        graph = make_fx(flat, decompositions, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
        return torch._inductor.compile(graph, examples, dict(_OPTIONS))
