"""Repeat a compiled graph on the same tensors, with none of its Python and none of its allocations.

On a GPU that is a CUDA graph. On a CPU it is the same idea: the kernel calls of one run are noted down with their
arguments, and made again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Call = Callable[[], Any]


class Replay:
    """Runs `graph(tensors)` any number of times. Each run overwrites the `outputs` of the last."""

    def __init__(self, graph: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> None:
        self.graph, self.tensors = graph, [x.detach() for x in tensors]
        self.calls: list[Call] = []
        self.outputs: Sequence[Tensor] = ()

    def __call__(self, times: int) -> None:
        if times and not self.calls:
            with torch.inference_mode(False):  # What is allocated now is written to later, in any mode.
                self.calls = self._capture() if self.tensors[0].is_cuda else self._record()
            times -= 1
        for call in self.calls * times:
            call()

    def _run(self) -> None:
        self.outputs = self.graph(self.tensors.copy())

    def _capture(self) -> list[Call]:
        """Run once, which warms every kernel up. Capturing then runs nothing."""
        self._run()
        results, captured = self.outputs, torch.cuda.CUDAGraph()
        with torch.cuda.device(self.tensors[0].device), torch.cuda.graph(captured, capture_error_mode="thread_local"):
            self._run()
        for output, result in zip(self.outputs, results, strict=True):
            output.copy_(result)
        return [captured.replay]

    def _record(self) -> list[Call]:
        """Run once, and return the calls that were made."""
        calls: list[Call] = []

        def noted(kernel: Callable[..., None], *args: Any) -> None:
            calls.append(partial(kernel, *args))
            kernel(*args)

        namespace = getattr(self.graph, "__globals__", {})
        kernels = {name: partial(noted, kernel) for name, kernel in namespace.items() if name.startswith("cpp_fused")}
        if not kernels:
            self._run()
            return [self._run]
        with patch.dict(namespace, kernels), _NoteOperators(calls):
            self._run()
        return calls


class _NoteOperators(TorchDispatchMode):
    """Notes the operators that Inductor leaves to torch, such as `cumsum`."""

    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(operator, *args, **(kwargs or {}))
        result = call()
        if not operator.is_view:
            self.calls.append(call if operator._schema.is_mutable else partial(_into, result, call))
        return result


def _into(destination: Any, call: Call) -> None:
    result = call()
    for held, value in zip(destination, result, strict=True) if isinstance(result, tuple) else [(destination, result)]:
        held.copy_(value)
