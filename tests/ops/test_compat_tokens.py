"""Paddle's own token entry points and raw gradients, under compat."""

import numpy as np
import paddle
import paddle.incubate.nn.functional as builtin
import pytest

from paddle_moe_ext import compat
from support import dispatch_runner, reference
from support.dispatch_cases import assert_same_bytes, cases_of
from support.dispatch_runner import to_tensor

pytestmark = pytest.mark.skipif(
    not hasattr(paddle._C_ops, "moe_permute"), reason="needs Paddle 3.1"
)


@pytest.fixture(autouse=True)
def never_waits_for_a_device(device, monkeypatch):
    """Under compat, Python must not look at a tensor's values."""

    def refuse(*_):
        raise AssertionError("this would synchronise a GPU")

    with compat.enable():
        for method in ("__bool__", "__int__", "__float__", "item"):
            monkeypatch.setattr(paddle.Tensor, method, refuse)
        yield


def some(op):
    chosen = [c for c in cases_of(op) if c.name.startswith(("S70-", "S0-", "S30-"))]
    return pytest.mark.parametrize("case", chosen, ids=str)


def forward(case, function):
    inputs = [to_tensor(value) for value in case.arguments]
    outputs = function(*inputs)
    dispatch_runner.check_outputs(case, [t.numpy() for t in outputs])
    return inputs, outputs


def check_raw_gradient(case, raw, before, after):
    """A raw gradient cannot tell a kept slot of weight 0 from a dropped one."""
    seeds = map(to_tensor, dispatch_runner.output_gradients(case))
    dx, dw = (t.numpy() for t in raw(*before, *seeds, *after))
    live = reference.widen(case.expected.weights_out) != 0
    expected = case.expected.only(live).gradients(*case.output_gradients())
    reference.assert_same_bits(dx, expected[0])
    assert_same_bytes(dw, expected[1])


@some("gate_dispatch")
def test_gate_dispatch(case):
    inputs, out = forward(case, builtin.moe_gate_dispatch)
    call = case, paddle._C_ops.moe_gate_dispatch_grad, (out[1], out[2], out[4]), inputs[3:]
    if inputs[-1]:
        check_raw_gradient(*call)
    else:
        with pytest.raises(ValueError, match="needs use_pad=True"):
            check_raw_gradient(*call)


@some("gate_dispatch_permute")
def test_gate_dispatch_permute(case):
    inputs, out = forward(case, builtin.moe_gate_dispatch_permute)
    call = case, paddle._C_ops.moe_gate_dispatch_permute_grad, (out[1], out[2], out[4])
    check_raw_gradient(*call, inputs[3:])
    with pytest.raises(ValueError, match=r"y_grad must have shape \[L, world_size = 7"):
        check_raw_gradient(*call, [*inputs[3:5], 7])


@some("partial_dispatch")
def test_partial_dispatch(case):
    inputs, out = forward(case, builtin.moe_gate_dispatch_partial_nosoftmaxtopk)
    raw = paddle._C_ops.moe_gate_dispatch_partial_nosoftmaxtopk_grad
    check_raw_gradient(case, raw, out[1:], [*inputs[3:5], *inputs[6:9]])


@pytest.mark.parametrize("shape", [[1, 2], [4, 1], [5, 2], [8]], ids=str)
def test_raw_gradients_refuse_tables_of_another_shape(shape):
    x, scores, ops = paddle.ones([4, 1]), paddle.ones([4, 3]), paddle._C_ops
    y, w, index, _, ids = builtin.moe_gate_dispatch(x, scores, None, 2, 4, True)
    bad_dw, bad_ids = paddle.ones(shape), paddle.zeros(shape, "int32")
    permuted = y.reshape([3, 1, 4, 1])
    for raw, dy in (ops.moe_gate_dispatch_grad, y), (ops.moe_gate_dispatch_permute_grad, permuted):
        with pytest.raises(ValueError, match=r"combine_weights_grad must have shape \[S, k\]"):
            raw(w, index, ids, dy, bad_dw, 2, 4, 1)
        with pytest.raises(ValueError, match=r"expert_id must have shape \[S, k\] = \[4, 2\]"):
            raw(w, index, bad_ids, dy, w, 2, 4, 1)
        with pytest.raises(ValueError, match="must have shape"):
            raw(w, bad_ids.T, ids, dy, w, 2, 4, 1)
    with pytest.raises(ValueError, match="combine_weights_grad must have shape"):
        ops.moe_gate_dispatch_partial_nosoftmaxtopk_grad(w, index, None, None, None, y, bad_dw)
    with pytest.raises(ValueError, match="multiple of capacity = 5 rows, but has 12"):
        ops.moe_gate_dispatch_grad(w, index, ids, y, w, 2, 5, True)


@some("gate_dispatch_and_quant")
def test_gate_dispatch_and_quant(case):
    forward(case, builtin.moe_gate_dispatch_and_quant)


@some("permute")
def test_raw_permute_always_gives_five_outputs(case):
    def raw(x, scale, expert_id, probs, experts, alignment, rows):
        packed = scale is not None and scale.dtype == paddle.int32
        arguments = x, scale, expert_id, probs, experts, [], alignment, True, packed, False, rows
        return paddle._C_ops.moe_permute(*arguments)

    forward(case, raw)


@pytest.mark.parametrize("do_gather", [(), (True,)], ids=["3.1", "3.2 and 3.3.0"])
def test_raw_permute_gives_four_outputs_to_earlier_paddles(do_gather):
    x, ids = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[1], [0]], "int32")
    rows, _, _, _ = paddle._C_ops.moe_permute(x, None, ids, x, 2, [1, 1], 1, *do_gather)
    assert rows.numpy().tolist() == [[2], [1]]


@pytest.mark.skipif(not hasattr(builtin, "batched_gemm"), reason="needs Paddle 3.3")
def test_batched_gemm_and_its_two_gradients():
    rng, sizes = np.random.default_rng(0), [2, 0, 3]
    x, w, dy = (rng.integers(-4, 5, s).astype(np.float32) for s in [(5, 4), (3, 4, 6), (5, 6)])
    owner = np.eye(3, dtype=np.float32).repeat(sizes, axis=0)
    for operands, flags, formula in [
        ((x, w), (False, False), "ne,nk,ekm->nm"),
        ((dy, w), (False, True), "ne,nm,ekm->nk"),
        ((x, dy), (True, False), "ne,nk,nm->ekm"),
    ]:
        result = builtin.batched_gemm(*map(to_tensor, operands), sizes, *flags)
        np.testing.assert_array_equal(result.numpy(), np.einsum(formula, owner, *operands))
    trainable = paddle.to_tensor(x, stop_gradient=False)
    with pytest.raises(NotImplementedError, match="trans_lhs has no gradient"):
        builtin.batched_gemm(trainable, to_tensor(dy), sizes, True, False)


@pytest.mark.parametrize("cleared", [False, True])
def test_raw_combine_no_weight_gradient_needs_only_the_shape_of_x(cleared):
    x, index = paddle.ones([5, 1]), paddle.to_tensor([[0, 1, 2, 3]])
    if cleared:
        x._clear_data()
    just_above = np.nextafter(np.float32(0.25), 1)
    weight = paddle.to_tensor(np.float32([[0.25, -0.25, just_above, -just_above]]))
    dx = paddle._C_ops.moe_combine_no_weight_grad(x, weight, index, paddle.full([1, 1], 7.0), 0.25)
    assert dx.numpy().ravel().tolist() == [0, 0, 7, 7, 0]  # a weight of exactly epsilon is dead


def test_raw_combine_no_weight_gradient_is_differentiable():
    dy = paddle.to_tensor([[3.0]], stop_gradient=False)
    slots = paddle.to_tensor([[1.0, 0.0, 1.0]]), paddle.to_tensor([[0, 1, 0]])
    dx = paddle._C_ops.moe_combine_no_weight_grad(paddle.ones([2, 1]), *slots, dy, 0.0)
    (first,) = paddle.grad((dx * dx).sum(), dy, create_graph=True)  # of (2 dy)^2
    assert [g.numpy().item() for g in (first, *paddle.grad(first, dy))] == [24, 8]
