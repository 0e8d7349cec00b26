from typing import Any

import numpy as np
from paddle import Tensor

from .. import _arguments
from .._call import call, graph_op
from ._attributes import checked_attributes

# How an exported model says that there is no limit.
_NO_LIMIT = float(np.finfo(np.float32).max)


class GLU:
    """The gated activation ``f(g) * (u + up_shift)``, as one kernel, in every float dtype.

    Call it on ``[..., 2I]``, or pass it as ``activation``. No finite gate gives a NaN gradient.

    Args:
        kind: ``f``; ``"silu"``, ``"gelu"``, ``"gelu_tanh"`` or ``"relu"``.
        alpha: ``"silu"`` is ``g * sigmoid(alpha * g)``.
        limit: First caps ``g`` above, and ``u`` on both sides.
        up_shift: Added to ``u`` after that.
        interleaved: Whether ``g`` and ``u`` are the even and odd columns, and not the two halves.

    Examples:
        >>> import paddle
        >>> from paddle_moe_ext import GLU
        >>> GLU("relu", limit=4)(paddle.to_tensor([-1.0, 2.0, 3.0, 5.0])).tolist()
        [0.0, 8.0]
    """

    def __init__(
        self,
        kind: str = "silu",
        *,
        alpha: float = 1.0,
        limit: float | None = None,
        up_shift: float = 0.0,
        interleaved: bool = False,
    ) -> None:
        self.attributes = checked_attributes(
            "moe_glu",
            columns=2,
            kind=kind,
            alpha=alpha,
            limit=_NO_LIMIT if limit is None else min(_arguments.real("limit", limit), _NO_LIMIT),
            up_shift=up_shift,
            interleaved=interleaved,
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.weighted(hidden, None)

    def weighted(self, hidden: Tensor, row_weights: Tensor | None) -> Tensor:
        """Also multiplies each row of ``hidden [N, 2I]`` by its weight, before rounding."""
        return _glu(hidden, row_weights, self.attributes)

    def __repr__(self) -> str:
        limit = self.attributes["limit"]
        shown = self.attributes | {"limit": None if limit == _NO_LIMIT else limit}
        return f"GLU({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


@graph_op
def _glu(hidden: Tensor, row_weights: Tensor | None, attributes: dict[str, Any]) -> Tensor:
    return call("moe_glu", x=hidden, row_weights=row_weights, **attributes)[0]
