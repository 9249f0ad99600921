"""A pass over Inductor's graph, so that no value is computed twice."""

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files


class ReuseValues(CustomGraphPass):
    """Tell Inductor which values to keep in a buffer: those that take some work and are read more than once.

    Left alone, it inlines such a value into each reader. That repeats the work, and for a hash or a Newton
    iteration, where each line reads the last one twice, it makes compiling take exponential time.
    """

    def __call__(self, graph: fx.Graph) -> None:
        _merge_repeats(graph)
        work: dict[fx.Node, int] = {}
        for node in graph.nodes:
            is_view, value = getattr(node.target, "is_view", False), node.meta.get("val")
            inlined = is_view or is_pointwise(node)
            operands = [x for x in node.args if isinstance(x, fx.Node)]
            work[node] = (not is_view) + sum(work[x] for x in operands) if inlined else 0
            work[node] += node.target is torch.ops.aten.where.self  # Loading a mask is slow.
            # Inductor's guess at a sum's layout can be far off. A gather loads one value at a time.
            if node.target in (torch.ops.aten.sum.dim_IntList, torch.ops.aten.gather.default):
                node.meta["inductor_realize_to_strides"] = True
            relaid = node.target is torch.ops.aten.clone.default  # From `contiguous()`, which asks for a layout.
            if not is_view and isinstance(value, Tensor) and (work[node] > 1 or relaid):
                reads, broadcast = _readers(node, value.numel())
                if broadcast or (reads > 1 and work[node] > 5):
                    node.meta["inductor_realize_to_strides"], work[node] = True, 0

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _merge_repeats(graph: fx.Graph) -> None:
    """Keep the first of several equal steps. An update and its predictive probability share many."""
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and not node.is_impure() and all(user.op != "output" for user in node.users):
            earlier = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _readers(node: fx.Node, size: int) -> tuple[int, bool]:
    """Count the reads of `node`, through any views, and say whether one of them broadcasts it."""
    reads, broadcast = 0, False
    for user in node.users:
        if getattr(user.target, "is_view", False):
            more, wider = _readers(user, size)
        else:
            value = user.meta.get("val")
            more, wider = max(1, user.args.count(node)), isinstance(value, Tensor) and value.numel() > size
        reads, broadcast = reads + more, broadcast or wider
    return reads, broadcast


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())
