"""Networks that predict rewards, as functions of one flat vector of weights for each replica."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev
from torch.nn.functional import gelu, pad

from torchbandit.encoders import PerReplica
from torchbandit.functional.noise import Noise, derive_seed

_VALUES_AT_ONCE = 1 << 23


def concatenate(context: Tensor, arm_features: Tensor) -> Tensor:
    """Return the network's input for a context `[..., d]` and an arm `[..., k]`, whose leading axes broadcast."""
    leading = torch.broadcast_tensors(context[..., :1], arm_features[..., :1])[0].shape[:-1]
    return torch.cat([context.expand(*leading, -1), arm_features.expand(*leading, -1)], -1)


def linear_start(shape: tuple[int, ...], fan_in: int, seed: int | None, purpose: str) -> Tensor:
    """Draw weights as `nn.Linear` does."""
    return (2 * Noise.seeded(derive_seed(seed, purpose), torch.float32).uniform(shape) - 1) / math.sqrt(fan_in)


class RewardNetwork(nn.Module):
    """A body from inputs `[*batch, N, d]` to `k` features, under a linear head. It holds only where the body starts.

    Every call takes `weights [*batch, P]`: the body's `size` weights, and then `width = k + 1` for each output.
    """

    start: Tensor  # [*batch, size]

    def __init__(self, shapes: Sequence[Sequence[int]], start: Tensor) -> None:
        super().__init__()
        self.shapes, self.sizes = list(shapes), [math.prod(shape) for shape in shapes]
        self.size, self.batch_shape, self.width = sum(self.sizes), start.shape[:-1], 0
        self.register_buffer("start", start)

    def body(self, weights: Tensor, inputs: Tensor, training: bool) -> Tensor:
        """Return `[*batch, N, k]`, given the body's own weights."""
        raise NotImplementedError

    def body_jacobian(self, weights: Tensor, inputs: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Jacobian `[*batch, N, M, size]` of the features times `head [*batch, M, k]`, and the features."""
        raise NotImplementedError

    def features(self, weights: Tensor, inputs: Tensor, training: bool = False) -> Tensor:
        """Return what the head sees, `[*batch, N, width]`: the body's features and a constant 1."""
        return pad(self.body(weights[..., : self.size], inputs, training), (0, 1), value=1.0)

    def forward(self, weights: Tensor, inputs: Tensor, training: bool = False) -> Tensor:
        """Return every output, `[*batch, N, O]`. Dropout acts only in `training`, and draws from torch's generator."""
        return self.features(weights, inputs, training) @ self._head(weights).mT

    def linearise(self, weights: Tensor, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values `[*batch, N, M]` and the Jacobian `[*batch, N, M, P]` of the `outputs [*batch, M]`."""
        head = self._head(weights)
        chosen = (outputs.unsqueeze(-1) == torch.arange(head.shape[-2], device=head.device)).to(head.dtype)
        head = chosen @ head
        jacobian, features = self.body_jacobian(weights[..., : self.size], inputs, head[..., :-1])
        features = pad(features, (0, 1), value=1.0)
        in_head = (chosen[..., None, :, :, None] * features[..., None, None, :]).flatten(-2)
        return features @ head.mT, torch.cat([jacobian, in_head], -1)

    @staticmethod
    def split(inputs: Tensor, values_per_row: int) -> Sequence[Tensor]:
        """Cut `inputs` into runs of rows, so that many requests need no more memory than a few."""
        return inputs.split(max(1, _VALUES_AT_ONCE // values_per_row), -2)

    def _head(self, weights: Tensor) -> Tensor:
        return weights[..., self.size :].unflatten(-1, (-1, self.width))


class OneHiddenLayer(RewardNetwork):
    """`Linear(dim, units)` and `GELU`. Its Jacobian is written out, since `torch.func` would cost most of a round."""

    def __init__(self, dim: int, units: int, batch_shape: Sequence[int], seed: int | None) -> None:
        super().__init__([(units, dim), (units,)], linear_start((*batch_shape, units * (dim + 1)), dim, seed, "body"))
        self.width = units + 1

    def body(self, weights: Tensor, inputs: Tensor, training: bool) -> Tensor:
        return gelu(self._activations(weights, inputs))

    def body_jacobian(self, weights: Tensor, inputs: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        z = self._activations(weights, inputs)
        below, density = torch.special.ndtr(z), torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        in_bias = (below + z * density).unsqueeze(-2) * head.unsqueeze(-3)
        return torch.cat([(in_bias.unsqueeze(-1) * inputs[..., None, None, :]).flatten(-2), in_bias], -1), z * below

    def _activations(self, weights: Tensor, inputs: Tensor) -> Tensor:
        matrix, bias = weights.split(self.sizes, -1)
        return inputs @ matrix.unflatten(-1, self.shapes[0]).mT + bias.unsqueeze(-2)


class ModuleNetwork(RewardNetwork):
    """A user's module from `[N, *input_shape]` to `[N, k]`, built for each replica. Frozen parameters stay fixed."""

    def __init__(
        self,
        build: Callable[[int], nn.Module],
        input_shape: Sequence[int],
        batch_shape: Sequence[int],
        seed: int | None,
    ) -> None:
        if isinstance(build, nn.Module) or not callable(build):
            raise TypeError(f"network must be a function from a seed to a new module, got {type(build).__name__}")
        copies = PerReplica(build, batch_shape, seed).stacked.to(torch.float32)
        trained = {name: x.detach() for name, x in copies.named_parameters() if x.requires_grad}
        flat = [x.reshape(*batch_shape, -1) for x in trained.values()] or [torch.empty(*batch_shape, 0)]
        super().__init__([x.shape[1:] for x in trained.values()], torch.cat(flat, -1).float())
        self.copies, self.names, self.input_shape = copies.requires_grad_(False), list(trained), tuple(input_shape)
        blank = self.start.new_zeros(*batch_shape, 2, math.prod(input_shape))
        try:
            self.width = self.features(self.start, blank).shape[-1]
        except RuntimeError as error:
            raise ValueError(f"network must take inputs {('N', *input_shape)} under torch.vmap: {error}") from error

    def body(self, weights: Tensor, inputs: Tensor, training: bool) -> Tensor:
        return self._unflatten(self._for_each_replica(self._call, training, weights, inputs))

    def body_jacobian(self, weights: Tensor, inputs: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        if torch.is_inference_mode_enabled():  # There, torch 2.11 gives slopes of 0.
            with torch.inference_mode(False), torch.no_grad():
                return self.body_jacobian(weights.clone(), inputs.clone(), head.clone())

        def outputs(fixed: dict[str, Tensor], weights: Tensor, row: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
            features = self._call(fixed, weights, row.unsqueeze(0))[0]
            return head @ features, features

        for_each_row = torch.vmap(jacrev(outputs, argnums=1, has_aux=True), (None, None, 0, None))
        jacobian, features = self._for_each_replica(for_each_row, False, weights, inputs, head)
        return self._unflatten(jacobian), self._unflatten(features)

    def _call(self, fixed: dict[str, Tensor], weights: Tensor, inputs: Tensor) -> Tensor:
        parts = zip(self.names, weights.split(self.sizes or [0]), self.shapes, strict=False)
        own = {name: part.view(shape) for name, part, shape in parts}
        features = functional_call(self.copies, fixed | own, inputs.unflatten(1, self.input_shape))
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == len(inputs)):
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(f"network must return one tensor [N, k], got {found} for N = {len(inputs)}")
        return features

    def _for_each_replica(self, function: Callable[..., Any], training: bool, *arguments: Tensor) -> Any:
        self.copies.train(training)
        held = *self.copies.named_parameters(), *self.copies.named_buffers()
        fixed = {name: x for name, x in held if name not in self.names}
        flat = (x.reshape(self.batch_shape.numel(), *x.shape[len(self.batch_shape) :]) for x in arguments)
        return torch.vmap(function, randomness="different" if training else "error")(fixed, *flat)

    def _unflatten(self, x: Tensor) -> Tensor:
        return x.reshape(*self.batch_shape, *x.shape[1:])
