"""Call a function of a module eagerly, or through its compiled graph."""

import os
import shutil
import threading
import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchbandit.compiling.contents import Contents
from torchbandit.compiling.replay import Replay

Function = Callable[..., Any]
_graphs: dict[object, Function] = {}


def compiler_available() -> bool:
    """Say whether Inductor will find a C++ compiler."""
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(shutil.which(name) for name in names)


def full_precision(device: torch.device) -> Any:
    """Turn autocast off, which would run the filter's products in half precision."""
    autocasting = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if autocasting else nullcontext()


class Runner:
    """Calls `function(module, *args)`, through a compiled graph once it is enabled. A module keeps it as `_run`.

    Arguments are tensors or hashable constants. The function returns a flat tuple of tensors. It may write into
    tensors, but not rebind the module's attributes.
    """

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._bound: dict[Hashable, tuple[Contents, Function]] = {}
        self._replays: dict[Hashable, tuple[Contents, Replay, list[tuple[int, Tensor]]]] = {}
        self._shortcuts: dict[Function, tuple[Contents, Replay, list[Any], Function]] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.enabled,)

    def enable(self) -> None:
        self.enabled = compiler_available()
        if not self.enabled:
            warnings.warn("no C++ compiler was found, so torchbandit runs eagerly", stacklevel=3)

    def __call__(self, function: Function, module: nn.Module, *args: Any) -> Any:
        """Make one call, which is differentiable if gradients are on."""
        if not self.enabled:
            return function(module, *args)
        graph, tensors = self._bind(function, module, args)
        return graph(tensors)

    def infer(self, function: Function, module: nn.Module, *args: Any, accepts: Function | None = None) -> Tensor:
        """Return the only result of a call that needs no gradient. Threads take turns. `args[0]` is a tensor.

        `accepts` opens the `shortcut` to later calls. It says whether plain values can stand for these tensors.
        """
        with self._lock:
            if not self.enabled:
                with torch.inference_mode(), full_precision(args[0].device):
                    (result,) = function(module, *args)
                return result.clone()  # This makes it an ordinary tensor again.
            contents, replay, slots = self._replay(function, module, args)
            if accepts is not None and args[0].is_cpu:
                self._shortcuts[function] = contents, replay, [slot.numpy() for _, slot in slots], accepts
            for place, slot in slots:
                given = args[place]
                slot.copy_(given.detach() if given.requires_grad else given)
            replay(1)
            return replay.outputs[0].clone()

    def shortcut(self, function: Function, *given: Any) -> Tensor | None:
        """Repeat an `infer` on new numbers and vectors, as yet unchecked. Return `None` if it has to go the long way.

        For one small request, each call into torch costs as much as the whole graph does, and this makes few.
        """
        if function not in self._shortcuts:
            return None
        contents, replay, views, accepts = self._shortcuts[function]
        values = [x.tolist() if _is_short(x) else x for x in given]
        if not (accepts(*values) and contents.unchanged()):
            return None
        with self._lock:
            for view, value in zip(views, values, strict=True):
                view[()] = value
            replay(1)
            return replay.outputs[0].clone()

    def repeat(self, times: int, function: Function, module: nn.Module, *args: Any) -> None:
        """Make the same call several times, for what it writes into its arguments, which must be contiguous."""
        if not self.enabled:
            for _ in range(times):
                function(module, *args)
            return
        graph, tensors = self._bind(function, module, args)
        for _ in range(times):
            graph(tensors.copy())

    def replayable(self, function: Function, module: nn.Module) -> Callable[[int], None]:
        """Return a faster `repeat`, for a function of the module alone. It serves until the module changes."""
        if not self.enabled:
            return lambda times: self.repeat(times, function, module)
        return self._replay(function, module, ())[1]

    def _replay(self, function: Function, module: nn.Module, args: tuple[Any, ...]) -> tuple[Contents, Replay, Any]:
        """Return the replay of this call, and the slot into which each tensor among `args` must first be copied."""
        key = (function, *[(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in args])
        found = self._replays.get(key)
        if found is None or not found[0].unchanged():
            contents = Contents(module)
            with torch.inference_mode(False), torch.no_grad(), full_precision(contents.tensors[0].device):
                own = tuple(x.new_zeros(x.shape) if isinstance(x, Tensor) else x for x in args)
                slots = [(place, x) for place, x in enumerate(own) if isinstance(x, Tensor)]
                found = self._replays[key] = contents, Replay(*self._bind(function, module, own)), slots
        return found

    def _bind(self, function: Function, module: nn.Module, args: tuple[Any, ...]) -> tuple[Function, list[Tensor]]:
        """Return the graph for this call, compiling it if it is new, and the list of its inputs."""
        kinds = [(x.shape, x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else x for x in args]
        key = (id(module), function, torch.is_grad_enabled(), *kinds)
        bound = self._bound.get(key)
        if bound is None or not bound[0].unchanged():
            contents = Contents(module)
            shared = (key[1:], type(module), contents.description(), torch.get_num_threads())
            if shared not in _graphs:
                _graphs[shared] = _compile(function, module, contents, args)
            bound = self._bound[key] = contents, _graphs[shared]
        return bound[1], bound[0].tensors + [x.contiguous() for x in args if isinstance(x, Tensor)]


def _is_short(x: Any) -> bool:
    return (x.is_cpu if type(x) is Tensor else isinstance(x, np.ndarray | np.generic)) and x.ndim < 2


def _compile(function: Function, module: nn.Module, contents: Contents, args: tuple[Any, ...]) -> Function:
    from torchbandit.compiling.inductor import build

    held = len(contents.tensors)

    def flat(*tensors: Tensor) -> Any:
        given = iter(tensors[held:])
        with contents.replaced(tensors[:held]):
            return function(module, *(next(given) if isinstance(x, Tensor) else x for x in args))

    return build(flat, [*contents.tensors, *(x.contiguous() for x in args if isinstance(x, Tensor))])
