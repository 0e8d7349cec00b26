"""Weights that are float tensors: one stack, or a list with one for each expert."""

from typing import Any

import paddle
from paddle import Tensor

from .. import _arguments
from .._call import autocast, call, graph_op


def given(value: Any) -> bool:
    """In traced code, SOT breaks its graph at ``if tensor is not None``, but not at this."""
    return value is not None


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
    is_int32 = _arguments.dtype_name(_arguments.tensor("counts", counts)) == "int32"
    return counts.astype("int64") if is_int32 else counts


def as_stored(matrices: list[Tensor]) -> tuple[list[Tensor], str]:
    """Undoes a transposed view, which a call would copy, and says whether there was one."""
    first = matrices[0]
    if not isinstance(first, Tensor) or first.is_contiguous() or first.ndim not in (2, 3):
        return matrices, "float"
    if not all(isinstance(matrix, Tensor) and matrix.ndim == first.ndim for matrix in matrices):
        return matrices, "float"
    turned = [matrix.transpose([1, 0] if first.ndim == 2 else [0, 2, 1]) for matrix in matrices]
    return (turned, "transposed") if turned[0].is_contiguous() else (matrices, "float")


@graph_op
def multiply(rows: Tensor, weight: Any, counts: Tensor, bias: Any, role: str) -> Tensor:
    weights, listed_weights = tensors_of(role or "weight", weight)
    biases, listed_biases = tensors_of(f"{role}_bias" if role else "bias", bias, optional=True)
    weights, format = as_stored(weights) if paddle.in_dynamic_mode() else (weights, "float")
    parameters = weights + biases
    if (dtype := autocast.matmul_dtype(_arguments.tensor("rows", rows))) is not None:
        rows, *parameters = (autocast.cast(tensor, dtype) for tensor in [rows, *parameters])
    return call_as(
        role,
        "moe_grouped_matmul" if format == "float" else "transposed_matmul",
        rows=rows,
        parameters=parameters,
        counts=int64_counts(counts),
        listed_weights=listed_weights,
        listed_biases=listed_biases,
    )


def call_as(role: str, operator: str, **arguments: Any) -> Tensor:
    try:
        return call(operator, **arguments)[0]
    except ValueError as error:
        if not role:
            raise
        raise ValueError(f"with {role} as the weight of moe_grouped_matmul: {error}") from None


def own_rows(matrix: Tensor) -> Tensor:
    """The index [N, 1] with which a combine gives each row of `matrix` [N, ...] its own place."""
    count = matrix.shape[0] if matrix.shape[0] >= 0 else paddle.shape(matrix)[0]
    return paddle.arange(count, dtype="int32").unsqueeze(1)
