"""The expert block without a gradient, on the buffers of any backend."""

from support import glu_reference, matmul_calls
from support.backends import dtype_code

SWIGLU = {
    "kind": "silu",
    "alpha": 1.0,
    "limit": float("inf"),
    "up_shift": 0.0,
    "interleaved": False,
}


def expert_block(backend, x, expert_id, weights, gate_up, down, experts, glu=SWIGLU, **optional):
    """gate_up and down are results of matmul_calls.weights. Biases and addend are optional."""
    y = backend.empty(x.shape, x.dtype)
    inner = down["width" if down["transposed"] else "height"]
    backend.call(
        "ExpertBlock",
        **{"tokens": x.shape[0], "k": expert_id.shape[1], "experts": experts, "hidden": x.shape[1]},
        **{"inner": inner, "dtype": dtype_code(x), "x": x, "y": y},
        **{"expert_id": expert_id, "id_dtype": dtype_code(expert_id)},
        **{"weight": weights, "weight_dtype": dtype_code(weights)},
        **{f"gate_up_{key}": value for key, value in gate_up.items()},
        **{f"down_{key}": value for key, value in down.items()},
        **glu | {"kind": glu_reference.KINDS.index(glu["kind"])},
        gate_up_bias=matmul_calls.per_expert(optional.get("gate_up_bias")),
        down_bias=optional.get("down_bias"),
        addend=optional.get("addend"),
        counts=backend.empty((experts,), "int64"),
    )
    return y
