"""Networks that turn contexts into a filter's features. Any `nn.Module` from `[N, ...]` to `[N, d]` is an encoder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.func import functional_call

from torchbandit import checks
from torchbandit.functional.noise import derive_seed


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed torch's own generator for a block, and then put it back. Dropout and `nn`'s initialisers take no other."""
    device = torch.device(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


class MLP(nn.Module):
    """Maps `[N, in_features]` to `[N, dim]`: the inputs if they are kept, the learned features, and a constant 1.

    Args:
        in_features: The size of a context.
        out_features: The number of learned features.
        hidden: The width of each hidden layer.
        keep_inputs: Whether the filter sees the inputs too. The learned features then only have to add to them.
        dropout: The share of hidden units left out while training.
        seed: Seeds the weights. `None` takes fresh entropy.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 16,
        hidden: Sequence[int] = (128,),
        *,
        keep_inputs: bool = False,
        dropout: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        widths = [checks.check_count("in_features", in_features), *(checks.check_count("hidden", x) for x in hidden)]
        self.in_features, self.keep_inputs = in_features, keep_inputs
        self.dim = in_features * keep_inputs + checks.check_count("out_features", out_features) + 1
        with seeded(derive_seed(seed, "encoder")):
            blocks = [(nn.Linear(*sizes), nn.ReLU(), nn.Dropout(dropout)) for sizes in pairwise(widths)]
            self.layers = nn.Sequential(*sum(blocks, ()), nn.Linear(widths[-1], out_features))

    def forward(self, context: Tensor) -> Tensor:
        checks.check_shape("context", context, (*context.shape[:-1], self.in_features))
        learned = self.layers(context)
        return torch.cat([*[context] * self.keep_inputs, learned, torch.ones_like(learned[..., :1])], -1)


class PerReplica(nn.Module):
    """One encoder for each replica, independently initialised and run as one batch.

    It takes `[rows · replicas, ...]` with the replicas fastest, which is how an `Agent` calls its encoder.
    Every parameter and buffer of `self.stacked` has the replicas on a new first axis.

    Args:
        build: Returns a new encoder from one replica's seed. Torch's generator has that seed too while it runs.
        batch_shape: The agent's.
        seed: Seeds all the encoders. `None` takes fresh entropy.
    """

    def __init__(self, build: Callable[[int], nn.Module], batch_shape: Sequence[int], seed: int | None = None) -> None:
        super().__init__()
        self.batch_shape = checks.check_batch_shape(batch_shape)
        copies = []
        for replica in range(self.batch_shape.numel()):
            with seeded(own := derive_seed(seed, "replica", replica)):
                copies.append(build(own))
        self.stacked = copies[0]
        for tensors in zip(*([*each.parameters(), *each.buffers()] for each in copies), strict=True):
            tensors[0].data = torch.stack([x.data for x in tensors])

    def forward(self, context: Tensor) -> Tensor:
        tensors = dict(self.stacked.named_parameters()), dict(self.stacked.named_buffers())
        encode = torch.vmap(lambda own, x: functional_call(self.stacked, own, x), (0, 1), 1, randomness="different")
        return encode(tensors, context.unflatten(0, (-1, self.batch_shape.numel()))).flatten(0, 1)
