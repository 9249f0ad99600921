"""Checks on what users pass in. They run at the public boundary, never inside a rollout."""

import math
import operator
import reprlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

type TensorLike = Tensor | np.ndarray | np.number[Any] | float | Sequence[Any]  # What `as_tensor` takes

LARGEST_INPUT = 1e15  # Squares and products of anything larger would overflow float32.


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an integer of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return operator.index(value)


def check_batch_shape(batch_shape: Sequence[int]) -> torch.Size:
    if not isinstance(batch_shape, Sequence):
        raise TypeError(f"batch_shape must be a tuple such as (64,), got {batch_shape!r}")
    return torch.Size(check_count("batch_shape", size) for size in batch_shape)


def check_instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an instance of {kind.__name__}, got {value!r}")


def check_placement(device: torch.device | str | None, dtype: torch.dtype) -> None:
    if device is not None and torch.device(device).type == "mps":
        raise ValueError("device can't be mps, which has no float64 for clocks and settings: use the CPU or CUDA")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be float32 or float64, got {dtype}: a belief can't be held in less precision")


def check_memory(what: str, needed: float, device: torch.device | str | None) -> None:
    """Refuse at once what would need more bytes than `device` has."""
    device = torch.device(device or torch.get_default_device())
    if device.type not in ("cpu", "cuda"):
        return
    has = _host_memory() if device.type == "cpu" else _gpu_memory(device)
    if needed > has:
        raise MemoryError(f"{what} would need about {needed / 1e9:,.1f} GB, but {device} has {has / 1e9:,.1f} GB")


def _host_memory() -> int:
    total, process = psutil.virtual_memory().total, psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(psutil, "RLIMIT_AS") else -1  # `ulimit -v`
    return total if limit < 0 else min(total, limit - process.memory_info().vms)


def _gpu_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory  # Unlike `mem_get_info`, this opens no context.


def as_tensor(name: str, value: Any, device: torch.device | None, dtype: torch.dtype | None = None) -> Tensor:
    """Return `value` as a tensor on `device`. Numbers, lists and arrays are moved there; a tensor must be there.

    With no `device`, a tensor may be anywhere.
    """
    if not isinstance(value, Tensor):
        if type(value) is float and dtype is not None:  # Twice as fast as the general way.
            return torch.scalar_tensor(value, dtype=dtype, device=device)
        try:
            # A copy, because torch can't view an array that is reversed, and warns about one that is read-only.
            return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value, dtype=dtype, device=device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"{name} must be a number, or a tensor or array of numbers, got {reprlib.repr(value)}"
            ) from error
    if value.device != device and device is not None:
        raise ValueError(f"{name} must be on {device}, got a tensor on {value.device}")
    if value.dtype == dtype:
        return value
    if value.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}")
    return value if dtype is None else value.to(dtype)


def leading_axis(name: str, value: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `()` if `value` has `shape`, and `(n,)` if it has one more axis in front."""
    if value.shape == shape:
        return ()
    if value.shape[1:] == shape:
        return (len(value),)
    raise ValueError(f"{name} must have shape {tuple(shape)}, or one more axis in front, got {tuple(value.shape)}")


def check_shape(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")


def check_values(name: str, value: Tensor, valid: Tensor, requirement: str) -> None:
    """Name the first entry of `value` that is not `valid`."""
    if not valid.all():
        place = (~valid).nonzero()[0].tolist()
        raise ValueError(
            f"{name} must be {requirement}, got {value[tuple(place)].item()}{f' at {place}' * bool(place)}"
        )


def check_range(name: str, value: Tensor, low: float, high: float, requirement: str) -> None:
    """Refuse NaN and values outside `[low, high]`."""
    extremes = value.detach().aminmax() if value.numel() > 1 else (value,) * value.numel()
    if not all(low <= x.item() <= high for x in extremes):
        check_values(name, value, (value >= low) & (value <= high), requirement)


def are_finite(values: list[Any]) -> bool:
    try:
        return math.hypot(*values) <= LARGEST_INPUT
    except (TypeError, OverflowError):
        return False


def check_finite(name: str, value: Tensor) -> None:
    # A live service pays for this on every call, and for a few values Python is faster than torch.
    if value.ndim != 1 or value.numel() > 256 or not are_finite(value.tolist()):
        check_range(name, value, -LARGEST_INPUT, LARGEST_INPUT, "finite and at most 1e15 in size")


@lru_cache(maxsize=64)
def is_reward(supports: Callable[[Tensor], Tensor], value: float) -> bool:
    return abs(value) <= LARGEST_INPUT and bool(supports(torch.scalar_tensor(value, dtype=torch.float64, device="cpu")))


def check_rewards(reward: Tensor, supports: Callable[[Tensor], Tensor], support: str) -> None:
    """Refuse rewards that the likelihood can't produce. NaN means "not observed"."""
    if reward.ndim == 0 and is_reward(supports, reward.item()):
        return
    if not (valid := supports(reward)).all():
        check_values("reward", reward, valid | reward.isnan(), f"{support}, or NaN if not observed")
    check_finite("reward", reward.nan_to_num(0.0, math.inf, -math.inf))
