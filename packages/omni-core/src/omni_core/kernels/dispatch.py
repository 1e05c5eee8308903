"""Picks the Triton kernel for tensors on a device that runs Triton, and the plain function for all others."""

import importlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, ParamSpec, TypeVar

from omni_core.device.accelerator import runs_triton

P = ParamSpec("P")
R = TypeVar("R")


class Kernel(Generic[P, R]):
    """Decorates a plain function whose first argument is a tensor. Its kernel has the same name."""

    enabled = True  # Tests turn it off, to compare the kernels with the plain functions.

    def __init__(self, plain: Callable[P, R]) -> None:
        self.plain = plain

    @cached_property
    def triton(self) -> Callable[P, R]:
        return getattr(importlib.import_module(f"{self.plain.__module__}_triton"), self.plain.__name__)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        return (self.triton if Kernel.enabled and runs_triton(first.device) else self.plain)(*args, **kwargs)
