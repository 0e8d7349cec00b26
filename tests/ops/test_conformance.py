"""In dygraph, every operator behaves as its twin does."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_moe_ext as ext
from support.conformance import (
    ROWS,
    as_list,
    assert_match,
    computed,
    gradients_of,
    in_larger_graph,
    is_float,
    leaves_of,
    loss_of,
    subsets,
    train_step,
    trainable_sets,
    twin_step,
)
from support.operator_table import all_rows

every_row = pytest.mark.parametrize("row", ROWS, ids=str)
DIFFERENTIABLE = [row for row in ROWS if loss_of(as_list(row.twin(*leaves_of(row)))) is not None]
every_differentiable_row = pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
# What plain Paddle does in a second backward pass or a higher order is not ours to specify.
every_row_with_our_backward = pytest.mark.parametrize(
    "row", [row for row in DIFFERENTIABLE if not getattr(row, "plain_backward", False)], ids=str
)


def test_every_public_operator_has_a_row():
    public = {getattr(ext, name) for name in ext.__all__ if name.startswith("moe_")}
    assert len(public) >= 5 and public <= {row.operator for row in all_rows()}


def flags(outputs):
    return [output.stop_gradient or not is_float(output) for output in as_list(outputs)]


def kept_by(function, inputs):
    kept = []
    with paddle.autograd.saved_tensors_hooks(lambda t: (kept.append(t), t)[1], lambda t: t):
        outputs = function(*inputs)
    return outputs, [tensor for tensor in kept if tensor._is_initialized()]


@every_row
def test_no_grad(device, row):
    with paddle.no_grad():
        outputs, kept = kept_by(row.call, leaves := leaves_of(row))
        expected = as_list(row.twin(*leaves_of(row)))
    outputs = as_list(outputs)
    assert_match([t.numpy() for t in outputs], [t.numpy() for t in expected])
    assert all(output.stop_gradient for output in outputs) and not kept
    factor = paddle.to_tensor(2.0, stop_gradient=False)
    (factor * outputs[0].astype("float32")).sum().backward()
    assert all(leaf.grad is None for leaf in leaves)


@every_row
@pytest.mark.parametrize("trainable", [False, True])
def test_strided_inputs_stay_views(device, row, trainable):
    owners = [paddle.to_tensor(np.stack([array, array], -1)) for array in row.inputs.values()]
    for owner in owners:
        owner.stop_gradient = not (trainable and is_float(owner))
    views = [owner[..., 1] for owner in owners]
    addresses = [view.data_ptr() for view in views]
    outputs, expected = as_list(row.call(*views)), as_list(row.twin(*leaves_of(row)))
    assert_match([t.numpy() for t in outputs], [t.numpy() for t in expected])
    assert [view.data_ptr() for view in views] == addresses


@every_row
def test_each_set_of_trainable_inputs(device, row):
    for trainable in trainable_sets(row):
        ours = train_step(in_larger_graph(row.call), leaves_of(row, trainable))
        assert_match(ours, twin_step(row, trainable))
        outputs, twins = (f(*leaves_of(row, trainable)) for f in (row.call, row.twin))
        assert [t.stop_gradient for t in as_list(outputs)] == flags(twins), trainable


@every_row
def test_each_set_of_used_outputs(device, row):
    floats = [i for i, t in enumerate(as_list(row.twin(*leaves_of(row)))) if is_float(t)]
    for trainable in trainable_sets(row):
        for used in subsets(floats, smallest=1):

            def step(function, used=used, trainable=trainable):
                def some(*leaves):
                    outputs = as_list(function(*computed(leaves)))
                    return [outputs[i] for i in used]

                return train_step(some, leaves_of(row, trainable))

            assert_match(step(row.call), step(row.twin))


@every_row
def test_kept_memory(device, row):
    for trainable in trainable_sets(row):
        inputs = dict(zip(row.inputs, leaves_of(row, trainable), strict=True))
        outputs, kept = kept_by(row.call, inputs.values())
        addresses = {tensor.data_ptr() for tensor in kept}
        for name, excuses in row.frees.items():
            if not set(excuses) & set(trainable):
                assert inputs[name].data_ptr() not in addresses, (name, trainable)
        assert not (kept and all(flags(outputs))), trainable


@every_differentiable_row
def test_backward_twice_with_retain_graph(device, row):
    def twice(function):
        outputs = as_list(function(*(leaves := leaves_of(row))))
        loss_of(outputs).backward(retain_graph=True)
        (loss_of(outputs) * 3).backward()
        return gradients_of(leaves)

    assert_match(twice(row.call), twice(row.twin))


@every_row_with_our_backward
def test_backward_twice_without_retain_graph(device, row):
    outputs = as_list(row.call(*leaves_of(row)))
    loss_of(outputs).backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss_of(outputs).backward()


@every_differentiable_row
def test_changing_a_kept_input_in_place_is_noticed(device, row):
    inputs = computed(leaves_of(row))
    outputs, kept = kept_by(row.call, inputs)
    addresses = {tensor.data_ptr() for tensor in kept}
    outputs = as_list(row.call(*inputs))
    changed = [t.detach().zero_() for t in inputs if t.data_ptr() in addresses]
    if changed:
        with pytest.raises(RuntimeError, match="inplace"):
            loss_of(outputs).backward()
    else:
        loss_of(outputs).backward()


def penalised(function, row, trainable, order):
    """The gradients of a loss on the gradients, order - 1 times over."""
    leaves = leaves_of(row, trainable)
    wanted = [leaf for leaf in leaves if not leaf.stop_gradient]
    results = [t for t in in_larger_graph(function)(*leaves) if is_float(t)]
    for _ in range(order - 1):
        results = paddle.grad(loss_of(results), wanted, create_graph=True)
    loss_of(results).backward()
    return gradients_of(leaves)


@every_row_with_our_backward
def test_second_order(device, row):
    if not row.second_order:
        with pytest.raises(RuntimeError, match="no second-order gradient"):
            penalised(row.call, row, None, 2)
        return
    for trainable in trainable_sets(row)[1:]:
        assert_match(penalised(row.call, row, trainable, 2), penalised(row.twin, row, trainable, 2))


@every_row_with_our_backward
def test_third_order_raises(device, row):
    with pytest.raises((RuntimeError, OSError), match=r"second.order"):
        penalised(row.call, row, None, 3)


@every_row
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(device, row, reentrant):
    def recomputed(*leaves):
        def floats(*inputs):  # Paddle's reentrant kind cannot return integers
            return tuple(t.astype("float32") for t in in_larger_graph(row.call)(*inputs))

        return recompute(floats, *leaves, use_reentrant=reentrant, preserve_rng_state=False)

    expected = [array.astype(np.float32) for array in twin_step(row)]
    assert_match(train_step(recomputed, leaves_of(row)), expected)


@every_row
def test_saved_tensors_hooks(device, row):
    def offloaded(*leaves):
        with paddle.autograd.saved_tensors_hooks(lambda t: t.numpy(), paddle.to_tensor):
            return in_larger_graph(row.call)(*leaves)

    assert_match(train_step(offloaded, leaves_of(row)), twin_step(row))


@every_differentiable_row
def test_inside_a_pylayer(device, row):
    """Forward runs without a graph, and backward makes and uses one of its own."""

    def first_output_of(function):
        class Layer(paddle.autograd.PyLayer):
            @staticmethod
            def forward(ctx, *inputs):
                ctx.save_for_backward(*inputs)
                output = as_list(function(*inputs))[0]
                assert output.stop_gradient
                return output

            @staticmethod
            def backward(ctx, dy):
                inputs = [tensor.detach() for tensor in ctx.saved_tensor()]
                for tensor in inputs:
                    tensor.stop_gradient = not is_float(tensor)
                with paddle.set_grad_enabled(True):
                    paddle.autograd.backward([as_list(function(*inputs))[0]], [dy])
                found = iter(gradients_of(inputs))
                return tuple(paddle.to_tensor(next(found)) if is_float(t) else None for t in inputs)

        return train_step(Layer.apply, leaves_of(row))

    assert_match(first_output_of(row.call), first_output_of(row.twin))


@every_row
@pytest.mark.parametrize("dtype, precision", [("float16", 2**-8), ("bfloat16", 2**-5)])
def test_mixed_dtypes_of_amp(device, row, dtype, precision):
    for group in row.dtype_groups:

        def mixed(*inputs, group=group):
            pairs = zip(row.inputs, inputs, strict=True)
            outputs = row.call(*(t.astype(dtype) if name in group else t for name, t in pairs))
            return [t.astype("float32") if is_float(t) else t for t in as_list(outputs)]

        assert_match(train_step(in_larger_graph(mixed), leaves_of(row)), twin_step(row), precision)
