"""A module whose buffers are a state tuple with one entry for each arm."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchbandit.checks import check_dtype
from torchbandit.functional.linalg import lay_out

State = Any  # Each filter has its own named tuple of tensors. All have those of `GaussianState`.


def copy_state(state: State) -> State:
    """Return a copy in the layout that is fastest to update. Gradients flow if they are on."""
    state = type(state)(*(x.clone(memory_format=torch.contiguous_format) for x in state))
    return state._replace(cov=lay_out(state.cov))


class Snapshotting(nn.Module):
    """A module that overwrites its buffers as it runs, and so must hand out copies of them."""

    arm_buffers: tuple[str, ...] = ()  # These have the arms on their first axis, and load at any arm count.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._buffers:
            if prefix + name in destination and not keep_vars:
                destination[prefix + name] = destination[prefix + name].clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        pairs = [(name, self.get_buffer(name), state_dict.get(prefix + name)) for name in self.arm_buffers]
        if all(saved is not None and saved.shape[1:] == own.shape[1:] for _, own, saved in pairs):
            for name, own, saved in pairs:
                if saved is not None and saved.shape != own.shape:
                    self._buffers[name] = own.new_empty_strided(saved.shape, own.stride())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Stateful(Snapshotting):
    """The buffers are overwritten in place, so that a compiled graph or a CUDA graph can be replayed on them."""

    state_type: ClassVar[Any]
    shared_fields: ClassVar[tuple[str, ...]] = ("clock", "seen")  # The fields with no axis of arms.

    def _register_state(self, state: State) -> None:
        for name, value in copy_state(state)._asdict().items():
            self.register_buffer(f"state_{name}", value.detach())
        self.state_names = tuple(f"state_{name}" for name in state._fields)

    @property
    def live_state(self) -> State:
        """The buffers themselves, which the next update overwrites."""
        return self.state_type(*map(self._buffers.__getitem__, self.state_names))

    @property
    def state(self) -> State:
        """A copy of the present state, to `scan` from or to `store` later."""
        return copy_state(self.live_state)

    def store(self, state: State) -> None:
        """Make `state`, which has this filter's shapes, the present state."""
        for held, value in zip(self.live_state, state, strict=True):
            if value is not held:
                held.copy_(value.detach() if value.requires_grad else value)

    def _map_arms(self, function: Callable[..., Tensor], *others: State) -> None:
        """Replace each field that has an axis of arms by `function` of it and of the same field in `others`."""
        state = self.live_state
        fields = [name for name in state._fields if name not in self.shared_fields]
        changed = {name: function(*(getattr(each, name) for each in (state, *others))) for name in fields}
        self._register_state(state._replace(**changed))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        check_dtype(fn(self.live_state.loc.new_zeros(())).dtype)
        clock = self.live_state.clock
        super()._apply(fn, recurse)
        if (moved := self.live_state.clock).dtype != clock.dtype:  # float32 can't count past 17 million rounds.
            self._buffers["state_clock"] = clock.to(moved.device)
        return self
