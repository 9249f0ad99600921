"""Call a function of a module eagerly, or through its compiled graph."""

import os
import shutil
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchbandit.compiling import graphs
from torchbandit.compiling.bound import Compiled, Taped
from torchbandit.compiling.contents import Contents
from torchbandit.compiling.graphs import Function, Traced
from torchbandit.compiling.precision import full_precision

_CALLS_BEFORE_TAPING = 40  # About as many as a recording takes to repay.
_MOST_TAPES = 16
_ARRAYS = np.ndarray, np.generic


def compiler_available() -> bool:
    """Say whether Inductor will find a C++ compiler."""
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(shutil.which(name) for name in names)


def not_traced[Plain: Function](function: Plain) -> Plain:
    """Do what `torch.compiler.assume_constant_result` does, without the second that importing it takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


class Runner:
    """Calls `function(module, *args)`, through a compiled graph once it is enabled. A module keeps it as `_run`.

    Until then, a call with no gradient that keeps coming is taped.

    Arguments are tensors or hashable constants. The function returns a flat tuple of tensors. It may write into
    tensors, but not rebind the module's attributes. Callers hold `lock`.

    The first `infer` of each function waits for its graph. After that the runner is taken to be in service: a call of
    a new shape runs eagerly, while another process compiles it.
    """

    def __init__(self, enabled: bool = False) -> None:
        self.enabled, self.required, self.lock = enabled, False, threading.RLock()
        self._served: set[Function] = set()
        self._kept: dict[Hashable, tuple[Hashable, Any]] = {}
        self._foreign_graphs: dict[Hashable, Traced] = {}
        self._bound: dict[int, dict[Hashable, Any]] = {}
        self._calls: Counter[Hashable] = Counter()
        self._shortcuts: dict[Function, tuple[Any, list[Any], Function]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.enabled,)

    def enable(self, required: bool = False) -> None:
        """Compile from now on. If that fails, raise if it is `required`, and otherwise warn and go on eagerly."""
        self.enabled, self.required = compiler_available(), required
        self._served.clear()
        self._shortcuts.clear()
        if not self.enabled:
            warnings.warn("no C++ compiler was found, so torchbandit runs eagerly", stacklevel=3)

    def __call__(self, function: Function, module: nn.Module, *args: Any) -> Any:
        """Make one call, which is differentiable if gradients are on."""
        bound = self._bind(function, module, args, wait=torch.is_grad_enabled() or not self._served)
        return function(module, *args) if bound is None else bound.graph(bound.inputs(args))

    def infer(self, function: Function, module: nn.Module, *args: Any, accepts: Function | None = None) -> Tensor:
        """Return the only result of a call that needs no gradient. `args[0]` is a tensor.

        `accepts` opens the `shortcut` to later calls. It says whether plain values can stand for these tensors, or,
        if the first has several axes, whether arrays like them are valid.
        """
        if torch.compiler.is_dynamo_compiling():
            with torch.no_grad():
                return function(module, *args)[0]
        with full_precision(args[0].device):
            bound = self._replay(function, module, args, function not in self._served, 1)
            self._served.add(function)
            if bound is None:
                with torch.inference_mode():
                    (result,) = function(module, *args)
                return result.clone()  # This makes it an ordinary tensor again.
            if accepts is not None and args[0].is_cpu and self.enabled == isinstance(bound, Compiled):
                self._shortcuts[function] = bound, [slot.numpy() for slot in bound.slots], accepts
            bound.load(args)
            return bound.replay(1)[0].clone()

    def shortcut(self, function: Function, *given: Any) -> Tensor | None:
        """Repeat an `infer` on new values, as yet unchecked. Return `None` if it has to go the long way.

        For a small request, each call into torch costs as much as the whole graph does, and this makes few.
        """
        if torch.compiler.is_dynamo_compiling() or function not in self._shortcuts:
            return None
        bound, views, accepts = self._shortcuts[function]
        if views[0].ndim > 1:
            if not (bound.load_alike(given) and accepts(*views) and bound.unchanged()):
                return None
            with full_precision(given[0].device):
                return bound.replay(1)[0].clone()
        values = list(map(_plain, given))
        if not (accepts(*values) and bound.unchanged()):
            return None
        for view, value in zip(views, values):  # noqa: B905 (`strict` takes a twentieth of a request.)
            view[()] = value
        return bound.replay(1)[0].clone()

    def repeat(self, times: int, function: Function, module: nn.Module, *args: Any) -> None:
        """Make the same call several times, for what it writes into its arguments, which must be contiguous."""
        with self.lock:
            if (bound := self._replay(function, module, args, not self._served, times)) is None:
                for _ in range(times):
                    function(module, *args)
                return
            tensors = bound.load(args)
            bound.replay(times)
            for slot, given in zip(bound.slots, tensors, strict=True):
                given.data.copy_(slot)  # Not `given`, since autograd would count it as changed even if it isn't.

    def replayable(self, function: Function, module: nn.Module, calls: int = 0) -> Callable[[int], object]:
        """Return a faster `repeat`, for about this many `calls` of a function of the module alone as it is now."""
        bound = self._replay(function, module, (), not self._served, calls)
        return (lambda times: [function(module) for _ in range(times)]) if bound is None else bound.replay

    def keep(self, purpose: Hashable, key: Hashable, build: Callable[[], Any]) -> Any:
        """Return the working space for a `purpose`. While its `key` stays, so does it, and so do its replays."""
        if purpose not in self._kept or self._kept[purpose][0] != key:
            with torch.inference_mode(False), torch.no_grad():  # It will be written to in any mode.
                self._kept[purpose] = key, build()
        return self._kept[purpose][1]

    def _replay(self, function: Function, module: nn.Module, args: tuple[Any, ...], wait: bool, calls: int) -> Any:
        """Return a `Bound` that has a replay, or `None`."""
        if self.enabled:
            with torch.inference_mode(False), torch.no_grad():
                if (compiled := self._bind(function, module, args, wait)) is not None:
                    compiled.prepare_replay(args)
                    return compiled
        return self._tape(function, module, args, calls)

    def _tape(self, function: Function, module: nn.Module, args: tuple[Any, ...], calls: int) -> Any:
        key = (function, *[(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in args])
        held = self._bound.get(id(module), {})
        if key not in held or not held[key].unchanged():
            if len(self._calls) > _MOST_TAPES**2:
                self._calls.clear()
            self._calls[key] += calls
            if self._calls[key] < _CALLS_BEFORE_TAPING or (key not in held and len(held) >= _MOST_TAPES):
                return None
            held = self._held(module)
            held[key], self._calls[key] = Taped(Contents(module), function, args), 0
        return held[key] if held[key].replay is not None else None

    def _held(self, module: nn.Module) -> dict[Hashable, Any]:
        if id(module) not in self._bound:
            self._bound[id(module)] = {}
            # What is bound refers to the module's attributes, and so to this runner. Left to Python's collector,
            # a CUDA graph in that cycle could be freed while another is being captured, which breaks the capture.
            weakref.finalize(module, _release, weakref.ref(self), id(module)).atexit = False
        return self._bound[id(module)]

    def _bind(self, function: Function, module: nn.Module, args: tuple[Any, ...], wait: bool) -> Compiled | None:
        """Return the graph for this call, compiling it if it is new, or `None` if the call is to be eager."""
        if not self.enabled:
            return None
        tracks = torch.is_grad_enabled()
        kinds = [(x.shape, x.dtype, x.device, x.requires_grad and tracks) if isinstance(x, Tensor) else x for x in args]
        held, key = self._held(module), (tracks, function, *kinds)
        if key not in held or not held[key].unchanged():
            try:
                traced = graphs.find(function, contents := Contents(module), args, self._foreign_graphs, wait)
            except Exception as error:  # A class may not be traceable, or the compiler or torch may not be as expected.
                if self.required:
                    raise
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
                warnings.warn(f"running eagerly, since compiling failed: {cause}", stacklevel=4)
                self.enabled = False
                return None
            if traced is None:
                return None
            held[key] = Compiled(contents, traced)
        return held[key]


def _release(reference: "weakref.ref[Runner]", module: int) -> None:
    if (runner := reference()) is not None:
        released = runner._bound.pop(module).values()
        runner._shortcuts = {key: each for key, each in runner._shortcuts.items() if each[0] not in released}


def _plain(x: Any) -> Any:
    """Return a number or a vector on the CPU as Python's own."""
    short = (x.is_cpu if type(x) is Tensor else isinstance(x, _ARRAYS)) and x.ndim < 2
    return x.tolist() if short else x
