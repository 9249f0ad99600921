"""Trace a function of tensors, and hand the graph to Inductor. Importing this module takes over a second."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
import torch._functorch.config
from torch import Tensor, fx
from torch._guards import TracingContext, tracing
from torch._inductor.codegen.cpp import CppTile2DKernel
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.symbol import SymT, free_symbol_is_type

from torchbandit.compiling.reuse import ReuseValues, is_pointwise
from torchbandit.compiling.stand_ins import STAND_INS

Graph = Callable[[list[Tensor]], Sequence[Tensor]]  # It empties the list that it is given.

_FEWEST_VALUES_TO_SHARE = 100_000  # With fewer, threads spend longer waiting for each other than they save.


def _transposes(kernel: Any, index: Any, rule: Any = CppTile2DKernel.need_vec_transpose) -> bool:
    """Never transpose a tile that is found through a tensor of indices. For that, torch 2.11 writes invalid C++."""
    return not free_symbol_is_type(index, SymT.TMP) and rule(kernel, index)


def build(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Graph:
    """Compile `function` for tensors like `inputs`. If gradients are on, the graph is differentiable."""
    # Fresh examples, because the graph would otherwise assume that tensors which alias now always will.
    examples = [torch.empty_like(x).requires_grad_(x.requires_grad and torch.is_grad_enabled()) for x in inputs]
    options = {
        "post_grad_custom_post_pass": ReuseValues(),
        "unroll_reductions_threshold": 17,  # Sums over a few features or arms then fuse with their neighbours.
        "cpp.enable_floating_point_contract_flag": "fast",
        "size_asserts": False,  # The graph is kept under a key that holds every shape.
        "alignment_asserts": False,
    }
    bare: list[Any] = []

    def keep_bare(graph: fx.GraphModule, examples: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():  # Inductor warns about its own use of torch.
            warnings.simplefilter("ignore", FutureWarning)
            bare.append((compiled := compile_fx_inner(graph, examples, **kwargs), graph))
        return compiled

    # A donated buffer would forbid `retain_graph`. Inductor's own cache still serves a second process.
    with (
        torch._functorch.config.patch(donated_buffer=False, enable_autograd_cache=False),
        patch.object(CppTile2DKernel, "need_vec_transpose", _transposes),
    ):
        traced = make_fx(function, STAND_INS, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
        outputs = _outputs(traced)
        if _widest_step(traced) < _FEWEST_VALUES_TO_SHARE:
            options["cpp.threads"] = 1
        # Inductor skips its cache on disk unless there is a shape environment, even for fixed shapes.
        with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True))):
            wrapped: Any = compile_fx(traced, examples, keep_bare, config_patches=options, ignore_shape_env=True)
    # With no gradient to track, autograd's wrapper has nothing to do, and takes as long as a small round.
    if len(bare) == 1 and not torch.is_grad_enabled():
        compiled, graph = bare[0]
        if len(graph.graph.find_nodes(op="placeholder")) == len(inputs) and _outputs(graph) == outputs:
            return compiled.current_callable
    return lambda tensors: wrapped(*tensors)


def _widest_step(graph: fx.GraphModule) -> int:
    values = (node.meta.get("val") for node in graph.graph.nodes if is_pointwise(node))
    return max((x.numel() for x in values if isinstance(x, Tensor)), default=0)


def _outputs(graph: fx.GraphModule) -> int:
    return len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
