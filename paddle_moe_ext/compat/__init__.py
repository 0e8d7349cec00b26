"""Runs model code written for Paddle's built-in MoE operators on this package, unedited.

Paddle's wrappers look up ``paddle._C_ops.<op>`` on every call, so replacing those entries works
whether the model was imported before or after.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from . import router_helpers
from .async_load import BlockingLoad
from .token_ops import TOKEN_OPS

__all__ = ["disable", "enable", "is_enabled"]

_NEEDED = ("moe_combine", "moe_combine_no_weight", "moe_gate_dispatch")
_ABSENT = object()
_originals: dict[tuple[Any, str], Any] = {}


def enable() -> contextlib.AbstractContextManager[Any]:
    """Routes Paddle's MoE entry points to this package. Calling it again changes nothing.

    In a ``with`` statement, it puts back the earlier state on exit. Run backward inside the block
    too: ERNIE's layers call the gradient entry points themselves.
    """
    missing = [name for name in _NEEDED if not hasattr(paddle._C_ops, name)]
    if missing:
        raise RuntimeError(
            f"compat needs Paddle 3.1 or later: Paddle {paddle.__version__} has no "
            f"{', '.join(missing)} to replace. Import the operators from paddle_moe_ext instead."
        )
    if is_enabled():
        return contextlib.nullcontext()
    for (owner, name), replacement in _replacements().items():
        _originals[owner, name] = getattr(owner, name, _ABSENT)
        setattr(owner, name, replacement)
    scope = contextlib.ExitStack()
    scope.callback(disable)
    return scope


def disable() -> None:
    """Puts back exactly what ``enable`` replaced."""
    while _originals:
        (owner, name), original = _originals.popitem()
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def is_enabled() -> bool:
    return bool(_originals)


def _replacements() -> dict[tuple[Any, str], Any]:
    ops: dict[str, Any] = {
        name: op for name, op in TOKEN_OPS.items() if hasattr(paddle._C_ops, name)
    }
    kernels = core._get_all_register_op_kernels()
    for name in router_helpers.__all__:
        if builtin := getattr(paddle._C_ops, name, None):
            ops[name] = _by_device(builtin, kernels.get(name, []), getattr(router_helpers, name))
    replacements = {(paddle._C_ops, name): op for name, op in ops.items()}
    if not hasattr(core, "AsyncLoad") or not paddle.device.cuda.device_count():
        replacements[core, "AsyncLoad"] = BlockingLoad
    return replacements


def _by_device(
    builtin: Callable[..., Any], kernel_keys: list[str], plain: Callable[..., Any]
) -> Callable[..., Any]:
    """Paddle's own op where it has a kernel for the first argument's device, else `plain`."""

    def op(first: paddle.Tensor, *rest: Any) -> Any:
        eager = isinstance(first, paddle.Tensor)
        place = str(first.place if eager else paddle.framework._current_expected_place())
        kind = place.partition(":")[0].removesuffix(")")  # Place(gpu:1) -> Place(gpu
        return (builtin if any(kind in key for key in kernel_keys) else plain)(first, *rest)

    return op
