"""Call a function of a module eagerly, or through its compiled graph."""

import os
import shutil
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from torchbandit.compiling.contents import Contents

Function = Callable[..., Any]
_graphs: dict[Hashable, Function] = {}


def compiler_available() -> bool:
    """Say whether Inductor will find a C++ compiler."""
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(shutil.which(name) for name in names)


class Runner:
    """Calls `function(module, *args)`, through a compiled graph once it is enabled. A module keeps it as `_run`.

    Arguments are tensors or hashable constants. The function returns a flat tuple of tensors. It may write into
    tensors, but not rebind the module's attributes.
    """

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._bound: dict[Hashable, tuple[Contents, Function]] = {}
        self._replay: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.enabled,)

    def enable(self) -> None:
        self.enabled = compiler_available()
        if not self.enabled:
            warnings.warn("no C++ compiler was found, so torchbandit runs eagerly", stacklevel=3)

    def __call__(self, function: Function, module: nn.Module, *args: Any) -> Any:
        if not self.enabled:
            return function(module, *args)
        graph, tensors = self.bind(function, module, args)
        return graph(tensors)

    def repeat(self, times: int, function: Function, module: nn.Module, *args: Any) -> None:
        """Make the same call several times, for what it writes into its arguments, which must be contiguous."""
        if not self.enabled:
            for _ in range(times):
                function(module, *args)
            return
        graph, tensors = self.bind(function, module, args)
        for _ in range(times):
            graph(tensors.copy())

    def replayable(self, function: Function, module: nn.Module) -> Callable[[int], None]:
        """Return a faster `repeat`, for a function that writes into the module alone. It serves until the module changes."""
        if not self.enabled:
            return lambda times: self.repeat(times, function, module)
        from torchbandit.compiling.replay import Replay

        graph, tensors = self.bind(function, module, ())
        signature = (graph, *(x.data_ptr() for x in tensors))
        if self._replay is None or self._replay[0] != signature:
            self._replay = signature, Replay(graph, tensors)
        return self._replay[1]

    def bind(self, function: Function, module: nn.Module, args: tuple[Any, ...]) -> tuple[Function, list[Tensor]]:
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


def _compile(function: Function, module: nn.Module, contents: Contents, args: tuple[Any, ...]) -> Function:
    from torchbandit.compiling.inductor import build

    held = len(contents.tensors)

    def flat(*tensors: Tensor) -> Any:
        given = iter(tensors[held:])
        with contents.replaced(tensors[:held]):
            return function(module, *(next(given) if isinstance(x, Tensor) else x for x in args))

    return build(flat, [*contents.tensors, *(x.contiguous() for x in args if isinstance(x, Tensor))])
