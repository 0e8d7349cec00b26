"""Loads the compiled library and calls its ops. The one place that knows Paddle's versions."""

import importlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import paddle
from paddle.base.framework import OpProtoHolder
from paddle.base.layer_helper import LayerHelper
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

_PACKAGE = Path(__file__).parent
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <checkout, git URL or sdist>"


def _describe(version: str, commit: str, has_cuda: bool) -> str:
    return f"Paddle {version} ({'GPU' if has_cuda else 'CPU'} build, commit {commit[:8]})"


def _read_build_record() -> dict[str, Any]:
    path = _PACKAGE / "_build.json"
    if not path.exists():
        raise ImportError(
            f"{_PACKAGE} is a source checkout without the compiled library. Run `pip install .` "
            "and import the package from another directory, or build in place with "
            "`pip install -e .`"
        )
    record: dict[str, Any] = json.loads(path.read_text())
    built = _describe(record["paddle_version"], record["paddle_commit"], record["cuda_toolkit"])
    running = _describe(
        paddle.version.full_version, paddle.version.commit, paddle.is_compiled_with_cuda()
    )
    # Checked first, as loading a library built for another Paddle can abort the process.
    if built != running:
        raise ImportError(
            f"paddle_moe_ext was built for {built}, but {running} is installed. "
            f"Rebuild it: {_REBUILD}"
        )
    return record


BUILD_RECORD = _read_build_record()
library: Any = importlib.import_module("._C", __package__)
load_op_meta_info_and_register_op(library.__file__)

_PADDLE_3 = int(paddle.version.major) >= 3
if _PADDLE_3:
    TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value, paddle.static.Variable)
    _run_custom_op = paddle._C_ops._run_custom_op
    _in_pir_mode = paddle.framework.in_pir_mode
else:
    TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable)  # type: ignore[assignment]
    _run_custom_op = paddle.base.core.eager._run_custom_op
    _in_pir_mode = bool

_Function = TypeVar("_Function", bound=Callable[..., Any])


def graph_op(function: _Function) -> _Function:
    """Makes to_static call `function` as it is, like one of Paddle's own operators."""
    marker = getattr(paddle.jit, "marker", None)
    if marker is not None:
        return cast(_Function, marker.unified(function))
    if _PADDLE_3:  # Paddle 2's SOT cannot hold a custom op, and must run it between two graphs
        importlib.import_module("paddle.jit.sot.utils.utils").paddle_api_list.append(function)
    return cast(_Function, paddle.jit.not_to_static(function))


def run_op(op: str, *arguments: Any) -> Sequence[paddle.Tensor]:
    """`arguments` are the op's inputs and then its attributes, of the right Python types."""
    if paddle.in_dynamic_mode():
        return _run_custom_op(op, *arguments)
    inputs = [value for value in arguments if value is None or isinstance(value, TENSOR_TYPES)]
    attributes = arguments[len(inputs) :]
    # Paddle's own shape callback cannot raise, so InferMeta is asked first.
    inferred = getattr(library, op)(*map(_meta_of, inputs), *attributes)
    if inferred.error:
        raise ValueError(inferred.error)
    if _in_pir_mode():
        return _run_custom_op(op, *arguments)
    return _append_to_program(op, inputs, attributes, inferred.outputs)


def trainable_together(*tensors: paddle.Tensor) -> Sequence[paddle.Tensor]:
    """For an op whose backward returns a gradient for each of `tensors`.

    A Paddle 2 program fails to build if only some are wanted, so the rest get trainable copies.
    """
    if paddle.in_dynamic_mode() or _in_pir_mode() or all(t.stop_gradient for t in tensors):
        return tensors
    inputs = [paddle.assign(tensor) if tensor.stop_gradient else tensor for tensor in tensors]
    for tensor in inputs:
        tensor.stop_gradient = False
    return inputs


def _meta_of(tensor: paddle.Tensor | None) -> Any:
    if tensor is None:
        return library.MetaTensor([], "")
    return library.MetaTensor(tensor.shape, str(tensor.dtype).removeprefix("paddle."))


def _append_to_program(
    op: str, inputs: Sequence[Any], attributes: Sequence[Any], output_metas: Sequence[Any]
) -> list[paddle.Tensor]:
    proto, helper = OpProtoHolder.instance().get_op_proto(op), LayerHelper(op)
    outputs = [helper.create_variable_for_type_inference(meta.dtype) for meta in output_metas]

    def by_name(slots: Any, values: Sequence[Any]) -> dict[str, Any]:
        pairs = zip(slots, values, strict=False)  # Paddle appends attributes of its own
        return {slot.name: value for slot, value in pairs if value is not None}

    helper.append_op(
        type=op,
        inputs=by_name(proto.inputs, inputs),
        outputs=by_name(proto.outputs, outputs),
        attrs=by_name(proto.attrs, attributes),
    )
    return outputs
