"""Weights that are float tensors: one stack, or a list with one for each expert."""

from typing import Any

import paddle
from paddle import Tensor

from .. import _arguments
from .._call import autocast, call, graph_op


def unwrapped(value: Any) -> Any:
    return list(value) if isinstance(value, paddle.nn.ParameterList) else value


def stacked(value: Any, name: str) -> Tensor:
    tensors, listed = tensors_of(name, value)
    return paddle.stack(tensors) if listed else tensors[0]


def tensors_of(name: str, value: Any, optional: bool = False) -> tuple[list[Tensor], int]:
    """The tensors, and the length of their list, or 0 if they are stacked."""
    if value is None and optional:
        return [], 0
    if isinstance(value, (list, tuple)):
        return _arguments.tensor_list(name, value), len(value)
    return [_arguments.tensor(name, value)], 0


def int64_counts(counts: Tensor) -> Tensor:
    is_int32 = str(_arguments.tensor("counts", counts).dtype).lower().endswith(".int32")
    return counts.astype("int64") if is_int32 else counts


@graph_op
def multiply(rows: Tensor, weight: Any, counts: Tensor, bias: Any, role: str) -> Tensor:
    weights, listed_weights = tensors_of(role or "weight", weight)
    bias_name = f"{role}_bias" if role else "bias"
    biases, listed_biases = tensors_of(bias_name, bias, optional=True)
    operands = [_arguments.tensor("rows", rows), *weights, *biases]
    if (dtype := autocast.matmul_dtype(rows)) is not None:
        operands = [autocast.cast(operand, dtype) for operand in operands]
    shared = {
        "counts": int64_counts(counts),
        "listed_weights": listed_weights,
        "listed_biases": listed_biases,
    }
    frozen = [i for i, operand in enumerate(operands) if operand.stop_gradient]
    if len(frozen) == len(operands) and not paddle.in_dynamic_mode():
        frozen = []  # a graph that is built with nothing to train may be trained once it is loaded
    if sum(position > 0 for position in frozen) < len(operands) - 1:
        return call_as(role, "moe_grouped_matmul", operands=operands, frozen=frozen, **shared)
    inputs = {"rows": operands[0], "parameters": operands[1:]}
    return call_as(role, "moe_grouped_matmul_frozen", **inputs, **shared)


def call_as(role: str, operator: str, **arguments: Any) -> Tensor:
    try:
        return call(operator, **arguments)[0]
    except ValueError as error:
        if not role:
            raise
        raise ValueError(f"with {role} as the weight of moe_grouped_matmul: {error}") from None


def own_rows(matrix: Tensor) -> Tensor:
    """The index [N, 1] with which a combine gives each row of `matrix` [N, M] its own place."""
    count = matrix.shape[0] if matrix.shape[0] >= 0 else paddle.shape(matrix)[0]
    return paddle.arange(count, dtype="int32").unsqueeze(1)
