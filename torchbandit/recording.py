"""Describe a module as the `{class_path, init_args}` that `building` makes it from."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

OWN_CLASSES: dict[str, type[nn.Module]] = {}  # By bare name, so that a file outlives a move between modules.
_PLAIN = bool, int, float, str


class Recorded(nn.Module):
    """A module that notes its constructor's arguments, with their defaults, so that a saved one can be built again.

    An argument that is kept under its own name, as a submodule or a plain value, may be replaced later.
    """

    init_args: Mapping[str, Any] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("torchbandit."):
            OWN_CLASSES[cls.__name__] = cls
            if "__init__" in vars(cls):
                cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]


def describe(value: Any) -> Any:
    """Return tensors and plain values. Whatever is neither torchbandit's nor `torch.nn`'s is only named."""
    if isinstance(value, nn.Module):
        return _describe_module(value)
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return (list if isinstance(value, list) else tuple)(map(describe, value))
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    if value is None or type(value) in _PLAIN:
        return value
    named = value if inspect.isfunction(value) else type(value)
    return {"object_path": named.__name__ if str(named.__module__).startswith("torchbandit.") else _path(named)}


def takes_builder(parameter: inspect.Parameter) -> bool:
    """Say whether a parameter is a function from a seed to a new module."""
    return "Callable[[int]" in str(parameter.annotation)


@cache
def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # An annotation may then name what was imported only for a type checker.
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return {name: each for name, each in inspect.signature(function, **options).parameters.items() if name != "self"}


def _describe_module(module: nn.Module) -> dict[str, Any]:
    kind, own = type(module), vars(module)
    held = own | own["_modules"]
    if (
        any(callable(own[name]) for name in own.keys() & dir(kind))
        or own["_forward_hooks"]
        or own["_forward_pre_hooks"]
    ):
        return {"class_path": f"{_path(kind)} with a hook or a replaced method"}
    if OWN_CLASSES.get(kind.__name__) is kind:
        noted = own.get("init_args", _Arguments())
        arguments = {name: value for name, value in noted.items() if name != "device"}
        kept = {name: describe(held[name]) for name in arguments if name in held and noted.is_kept(name, held[name])}
        return {"class_path": kind.__name__, "init_args": arguments | kept}
    if getattr(nn, kind.__name__, None) is not kind:
        return {"class_path": _path(kind)}
    # Layers keep their arguments as attributes, except that a `bias` becomes a parameter or `None`.
    arguments = {name: describe(own[name]) for name in parameters_of(kind.__init__) if name in own}
    if "bias" in parameters_of(kind.__init__):
        arguments["bias"] = getattr(module, "bias", None) is not None
    if isinstance(module, nn.Sequential):
        arguments["args"] = list(map(describe, module))
    return {"class_path": f"torch.nn.{kind.__name__}", "init_args": arguments}


def _recording(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def record(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        parameters, built = parameters_of(init), dict[str, Any]()

        def watched(name: str, value: Any) -> Any:
            is_builder = name in parameters and takes_builder(parameters[name]) and callable(value)
            return _Builder(value, name, built) if is_builder and not isinstance(value, nn.Module) else value

        given = dict(zip(parameters, args, strict=False))
        first = [watched(name, value) for name, value in given.items()]
        init(self, *first, *args[len(first) :], **{name: watched(name, value) for name, value in kwargs.items()})
        # A `None` for the base class is noted from there, unless this class put something in its place.
        given |= {name: value for name, value in kwargs.items() if name in parameters or value is not None}
        vars(self)["init_args"] = _Arguments.of(self, parameters, given, built)

    return record


class _Arguments(dict[str, Any]):
    """One constructor's arguments, described. A submodule stands as `None`, and is described when it is saved."""

    def __init__(self) -> None:
        self.defaults: dict[str, Any] = {}  # Those that the caller left out
        self.parts: set[str] = set()  # Those that may be modules
        self.built: dict[str, Any] = {}  # What each function from a seed to a module gave

    @classmethod
    def of(
        cls,
        module: nn.Module,
        parameters: Mapping[str, inspect.Parameter],
        given: dict[str, Any],
        built: dict[str, Any],
    ) -> "_Arguments":
        noted, inherited = cls(), vars(module).get("init_args", cls())
        noted.built = {name: x for name, x in inherited.built.items() if name in given.keys() - parameters} | built
        for name, parameter in parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:  # The base class has filled in the rest.
                noted.defaults |= inherited.defaults
                noted.parts |= inherited.parts
            elif given.get(name, parameter.default) is parameter.default is not parameter.empty:
                noted.defaults[name] = describe(parameter.default)
            if any(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in get_args(parameter.annotation)):
                noted.parts.add(name)
        kept = {name for name, value in given.items() if value is not None and module._modules.get(name) is value}
        noted.parts |= kept
        noted.update(noted.defaults | {name: None if name in kept else describe(x) for name, x in given.items()})
        noted.update(noted.built)
        return noted

    def is_kept(self, name: str, held: Any) -> bool:
        """Say whether `held`, the module's attribute of this name, is that argument as it stands now."""
        if isinstance(held, nn.Module):
            return name in self.parts and self[name] is None
        plain = type(held) in _PLAIN and type(self[name]) in _PLAIN
        return plain or (inspect.isfunction(held) and isinstance(self[name], dict) and "object_path" in self[name])


class _Builder:
    """Stands for a function from a seed to a module, and describes the first module that it gives."""

    def __init__(self, build: Callable[[int], nn.Module], name: str, built: dict[str, Any]) -> None:
        self.build, self.name, self.built = build, name, built

    def __call__(self, seed: int) -> nn.Module:
        module = self.build(seed)
        if self.name not in self.built:
            self.built[self.name] = describe(module)
        return module


def _path(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"
