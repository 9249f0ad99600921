"""Repeat a compiled graph on the same tensors, with none of its Python and none of its allocations.

On a GPU that is a CUDA graph. On a CPU it is the same idea: the kernel calls of one run are noted down with their
arguments, and made again.
"""

import gc
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]


class Replay:
    """Runs `graph(tensors)` any number of times, and returns its outputs. Each run overwrites those of the last."""

    def __init__(self, graph: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> None:
        self.graph, self.tensors = graph, [x.detach() for x in tensors]
        self.calls: list[Call] = []
        self.outputs: Sequence[Tensor] = ()

    def __call__(self, times: int) -> Sequence[Tensor]:
        if times and not self.calls:
            # What is allocated now is written to later, in any mode.
            with torch.inference_mode(False), torch.no_grad():
                self.calls = self._capture() if self.tensors[0].is_cuda else self._record()
            times -= 1
        for call in self.calls * times:
            call()
        return self.outputs

    def _run(self) -> Call:
        """Run once, and return a call that does so again. It must not refer to `self`, which would make a cycle."""
        graph, tensors = self.graph, self.tensors
        self.outputs = tuple(graph(tensors.copy()))
        return partial(_into, self.outputs, lambda: tuple(graph(tensors.copy())))

    def _capture(self) -> list[Call]:
        """Run once, which warms every kernel up. Capturing then runs nothing."""
        again, device = self._run(), self.tensors[0].device
        gc.collect()  # Freeing another CUDA graph during the capture would break it.
        try:
            captured, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
            with (
                torch.cuda.device(device),
                torch.cuda.graph(captured, stream=stream, capture_error_mode="thread_local"),
            ):
                again()
        except RuntimeError as error:
            message = f"running with no CUDA graph, since its capture failed: {error}"
            warnings.warn(message.splitlines()[0], stacklevel=2)
            return [again]
        return [captured.replay]

    def _record(self) -> list[Call]:
        """Run once, and return the calls that were made."""
        calls: list[Call] = []

        def noted(kernel: Callable[..., None], *args: Any) -> None:
            calls.append(partial(kernel, *args))
            kernel(*args)

        graph: Any = self.graph
        namespace = getattr(graph, "__globals__", {})
        kernels = {name: partial(noted, kernel) for name, kernel in namespace.items() if name.startswith("cpp_fused")}
        try:
            operators = _noting_operators(calls)
        except ImportError:
            kernels = {}
        if not kernels:
            return [self._run()]
        noting: Any = FunctionType(graph.__code__, namespace | kernels)  # A copy, since other threads share the graph.
        if isinstance(graph, MethodType):
            noting = MethodType(noting, graph.__self__)
        with operators:
            self.outputs = noting(self.tensors.copy())
        return calls


def _noting_operators(calls: list[Call]) -> Any:
    """Return a context that notes the operators that Inductor leaves to torch, such as `cumsum`."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noting(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # Otherwise torch imports Dynamo, which takes a second.
            return False

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            call = partial(operator, *args, **(kwargs or {}))
            result = call()
            if not operator.is_view:
                calls.append(call if operator._schema.is_mutable else partial(_into, result, call))
            return result

    return Noting()


def _into(destination: Any, call: Call) -> None:
    result = call()
    for held, value in zip(destination, result, strict=True) if isinstance(result, tuple) else [(destination, result)]:
        held.copy_(value)
