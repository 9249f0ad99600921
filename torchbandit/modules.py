"""What the modules that change as they run have in common: filters, agents, environments and learners."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, cast

import torch
from torch import nn


def exclusive[Method: Callable[..., Any]](method: Method) -> Method:
    """Make threads take turns at `method`, by the object's `lock`."""

    @wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return method(self, *args, **kwargs)
        with self.lock:
            return method(self, *args, **kwargs)

    return cast(Method, call)


@contextmanager
def evaluation_mode(module: nn.Module | None) -> Iterator[None]:
    """Turn off gradients and dropout for a block, and then put each part back in its own mode."""
    training = [] if module is None else [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        with torch.no_grad():
            yield
    finally:
        for part in training:
            part.training = True


def overrides(module: object, base: type, *names: str) -> bool:
    """Say whether `module`, or its class, has replaced any of these methods of `base`."""
    kind, own = type(module), vars(module)
    for name in names:  # noqa: SIM110 (A generator would take thrice as long, many times a round.)
        if name in own or getattr(kind, name) is not getattr(base, name):
            return True
    return False


def rename_keys(state_dict: dict[str, Any], old: str, new: str) -> None:
    """Give the entries of an earlier format that start with `old` their present names."""
    for key in [key for key in state_dict if key.startswith(old)]:
        state_dict[new + key.removeprefix(old)] = state_dict.pop(key)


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
