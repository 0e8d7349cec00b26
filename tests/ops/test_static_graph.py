import numpy as np
import paddle
import pytest

import paddle_moe_ext as ext
from support import reference
from support.cases import COMBINE_CASES, MODES, empty_cases, random_case
from support.dispatch_cases import DISPATCH_CASES
from support.dispatch_runner import check_dispatch, run_dispatch
from support.reference import FLOATS
from support.runners import (
    STATIC_MODES,
    OpcodeExecutorCache,
    check_combine,
    needs_paddle_3,
    run,
    to_tensor,
)

# The two kinds of to_static take long, and the conformance tests run every operator in them.
PROGRAM_FIRST = [pytest.param(m, marks=[pytest.mark.slow] * (m != "program")) for m in STATIC_MODES]
COMBINE = [
    *(random_case(0, 9, 3, 20, 40, dtype, mode) for dtype in FLOATS for mode in MODES),
    # Paddle's executor threads flush subnormals to zero.
    *(case for case in COMBINE_CASES if case.name.startswith("rounding-float32")),
    *empty_cases(),
]
# One case of each operator at each of these sizes.
DISPATCH = {
    (case.op, size): case
    for case in DISPATCH_CASES
    for size in ("S70-", "S0-", "-C0-H4")
    if size in case.name and case.differentiable
}


@pytest.mark.parametrize("mode", PROGRAM_FIRST)
@pytest.mark.parametrize("case", COMBINE, ids=str)
def test_combine(device, mode, case):
    check_combine(case, mode)


@pytest.mark.parametrize("mode", PROGRAM_FIRST)
@pytest.mark.parametrize("case", DISPATCH.values(), ids=str)
def test_dispatch(device, mode, case):
    check_dispatch(case, mode)


@pytest.mark.parametrize("mode", STATIC_MODES)
@pytest.mark.parametrize("trainable", [0, 1])
def test_one_gradient_alone(device, mode, trainable):
    case = random_case(0, 9, 3, 20, 40, "float32", "weighted")
    call = ext.moe_combine, (case.x, case.weight, case.index), [trainable], [case.dy]
    reference.assert_same_bits(run(mode, *call)[1][0], run("dygraph", *call)[1][0])


@pytest.mark.parametrize("mode", PROGRAM_FIRST)
@pytest.mark.parametrize("trainable, seeded_outputs", [(0, 1), (0, 2), (1, 2)])
@pytest.mark.parametrize("op", ["gate_dispatch", "partial_dispatch"])
@pytest.mark.parametrize("size", ["S70-", "S0-"])
def test_one_dispatch_gradient_alone(device, mode, trainable, seeded_outputs, op, size):
    ours, eager = (
        run_dispatch(DISPATCH[op, size], way, [trainable], seeded_outputs)[1][0]
        for way in (mode, "dygraph")
    )
    reference.assert_same_bits(ours, eager)


def token_path(x, gate, capacity):
    rows, weights, index, _, _ = ext.moe_gate_dispatch(x, gate, None, 2, capacity, True)
    index = index.transpose([1, 0])
    masked = ext.moe_combine_no_weight(rows * rows, weights, index)
    return masked + ext.moe_combine(rows, weights, index)


@pytest.mark.parametrize("full_graph", [False, True])
def test_one_compiled_function_trains_at_changing_sizes(device, full_graph):
    specs = [paddle.static.InputSpec([None, size], "float32") for size in (8, 4)]
    compiled = paddle.jit.to_static(
        token_path, specs if full_graph else None, full_graph=full_graph
    )
    rng = np.random.default_rng(0)
    for tokens in (5, 9, 14, 3, 21, 30, 6):
        arrays = rng.random((tokens, 8), np.float32), rng.random((tokens, 4), np.float32)
        results = []
        for function in (token_path, compiled):
            inputs = [to_tensor(array, trainable=True) for array in arrays]
            y = function(*inputs, 5 if full_graph else tokens // 2)
            y.backward(paddle.ones_like(y))
            results.append([y, *(tensor.grad for tensor in inputs)])
        for eager, static in zip(*results, strict=True):
            np.testing.assert_allclose(static.numpy(), eager.numpy(), rtol=1e-6)


@needs_paddle_3
def test_sot_makes_one_graph():
    def model(x, gate):
        return token_path(x + 1, gate, 3) + 1

    OpcodeExecutorCache().clear()
    paddle.jit.to_static(model, full_graph=False)(paddle.rand([5, 8]), paddle.rand([5, 4]))
    assert OpcodeExecutorCache().translate_count == 1  # a break would translate the rest apart
