"""What ``patch_model`` puts in place of the forward of a block's experts."""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from ..functional import (
    moe_combine,
    moe_combine_no_weight,
    moe_dispatch,
    moe_experts,
    moe_grouped_matmul,
)
from ..functional.glu import GLU


def stacked_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    return moe_experts(
        hidden_states,
        top_k_index,
        top_k_weights,
        experts.gate_up_proj,
        experts.down_proj,
        activation=_gated(experts.act_fn),
    )


def listed_forward(experts: Any, x: Tensor, expert_id: Tensor, weights: Tensor) -> Tensor:
    # Adapters and hooks that were added since would silently be skipped.
    if obstacle := obstacle_in(experts):
        raise RuntimeError(
            f"This block changed after patch_model: {obstacle}. Call compat.unpatch_model(model)."
        )
    first = experts[0]
    activation = None if first.fuse_swiglu else _gated(first.act_fn)
    *gate_up, down = [
        [expert._sub_layers[name].weight for expert in experts] for name in _projections(first)
    ]
    if len(gate_up) == 1:
        return moe_experts(x, expert_id, weights, gate_up[0], down, activation=activation)
    # Separate gate and up matrices are not joined, which would copy them.
    inner_weights = weights if activation is None else None
    rows, index, counts, row_weights = moe_dispatch(x, expert_id, len(experts), inner_weights)
    hidden = paddle.concat([moe_grouped_matmul(rows, weight, counts) for weight in gate_up], 1)
    hidden = GLU().weighted(hidden, row_weights) if activation is None else activation(hidden)
    outputs = moe_grouped_matmul(hidden, down, counts)
    if activation is None:
        return moe_combine_no_weight(outputs, index)
    return moe_combine(outputs, weights, index)


def gpt_oss_forward(
    experts: Any, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor
) -> Tensor:
    """`routing_weights` has a column for every expert, and gate and up are interleaved."""

    def activation(gate_up: Tensor) -> Tensor:
        gate = paddle.clip(gate_up[:, ::2], max=experts.limit)
        up = paddle.clip(gate_up[:, 1::2], -experts.limit, experts.limit)
        return gate * F.sigmoid(experts.alpha * gate) * (up + 1)

    y = moe_experts(
        hidden_states.reshape([-1, experts.hidden_size]),
        router_indices,
        paddle.index_sample(routing_weights, router_indices),
        experts.gate_up_proj,
        experts.down_proj,
        activation=activation,
        gate_up_bias=experts.gate_up_proj_bias,
        down_bias=experts.down_proj_bias,
    )
    return y.reshape([hidden_states.shape[0], -1, experts.hidden_size])


@paddle.jit.not_to_static  # its loops over layers cannot be translated
def obstacle_in(experts: Any) -> str | None:
    """Why listed experts are more than their weights, if they are. Cheap enough for every call."""
    names = _projections(experts[0])
    for index, expert in enumerate(experts):
        if expert._forward_pre_hooks or expert._forward_post_hooks:
            return f"expert {index} has forward hooks"
        if _has_other_forward(expert):
            return f"the forward of expert {index} has been replaced"
        for name in names:
            linear = expert._sub_layers[name]
            if type(linear) is not paddle.nn.Linear:
                return f"{name} of expert {index} is a {type(linear).__name__}, not a plain Linear"
            if linear._forward_pre_hooks or linear._forward_post_hooks:
                return f"{name} of expert {index} has forward hooks"
            if _has_other_forward(linear):
                return f"the forward of {name} of expert {index} has been replaced"
            # In training, Qwen adds an idle expert's output for a row of zeros to the first token.
            if linear._parameters.get("bias") is not None:
                return f"{name} of expert {index} has a bias"
    return None


def _has_other_forward(layer: Any) -> bool:
    """to_static also sets a forward on the layer: its translation of the layer's own."""
    return "forward" in vars(layer) and "forward" not in layer._original_funcs


def _projections(expert: Any) -> list[str]:
    gate_up = [expert.gate_up_proj_name] if expert.fuse_up_gate else ["gate_proj", "up_proj"]
    return [*gate_up, "down_proj"]


def _gated(act_fn: Any) -> Callable[[Tensor], Tensor] | None:
    """The `activation` of moe_experts, whose default is the fused form for SiLU."""
    if type(act_fn) is paddle.nn.Silu:
        return None

    def activation(gate_up: Tensor) -> Tensor:
        gate, up = paddle.chunk(gate_up, 2, axis=-1)
        return act_fn(gate) * up

    return activation
