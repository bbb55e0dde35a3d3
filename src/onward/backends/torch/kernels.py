"""Making torch choose deterministic kernels, and learning which operations have none."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_NO_KERNEL = r"(.+?) (?:does not have a deterministic impl|defaults to a non-deterministic)"
# These have a deterministic kernel, but choose it only if the lack of one would be an error.
_ATTENTION = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)


@contextmanager
def _flags(strict: bool) -> Iterator[None]:
    """Not `use_deterministic_algorithms`, which takes a second to import the compiler."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=not strict)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warned)


@contextmanager
def deterministic(strict: bool) -> Iterator[None]:
    """The mode would also fill each new tensor, which costs time and helps only faulty code."""
    filled = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        with _flags(strict):
            yield
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(filled)


@contextmanager
def deterministic_on_cuda(overrule: bool) -> Iterator[None]:
    """cuDNN's attention has no deterministic backward pass, so the other kernels take its place."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    tuning, attention = torch.backends.cudnn.benchmark, torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cudnn.benchmark = tuning and not overrule
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with strict_within(_ATTENTION):
            yield
    finally:
        torch.backends.cudnn.benchmark = tuning
        torch.backends.cuda.enable_cudnn_sdp(attention)


@contextmanager
def strict_within(operations: Iterable[str]) -> Iterator[None]:
    """While deterministic kernels are on, run these `aten` operations in the strict mode."""
    library = torch.library.Library("aten", "IMPL")
    for name in operations:
        library.impl(name, _strictly(name), "BackendSelect", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


def _strictly(name: str) -> Callable[..., Any]:
    operation = getattr(torch.ops.aten, name).default

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        if not torch.are_deterministic_algorithms_enabled():
            return operation.redispatch(below, *arguments, **keywords)
        with _flags(strict=True):
            return operation.redispatch(below, *arguments, **keywords)

    return kernel


@contextmanager
def reported(report: Callable[[str], None]) -> Iterator[None]:
    """Turn torch's warnings of such operations into calls of `report`."""
    shown = warnings.showwarning

    def show(message: Warning | str, *others: Any, **keywords: Any) -> None:
        if found := re.match(_NO_KERNEL, str(message)):
            report(found[1])
        else:
            shown(message, *others, **keywords)

    warnings.filterwarnings("always", _NO_KERNEL, UserWarning)
    warnings.showwarning = show
    try:
        yield
    finally:
        if warnings.showwarning is show:
            warnings.showwarning = shown
