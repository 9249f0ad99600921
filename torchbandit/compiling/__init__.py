"""Run a function of a module as one Inductor graph.

`torch.compile` checks its guards on every call, which costs more than a whole round of a small bandit. So the
function is traced once, with the module's tensors as inputs, and handed straight to the same compiler. Modules of
the same structure share a graph, whatever their seeds and settings.
"""

from torchbandit.compiling.contents import Contents
from torchbandit.compiling.runner import Runner, compiler_available, full_precision

__all__ = ["Contents", "Runner", "compiler_available", "full_precision"]
