"""A model that uses every registered op. As a script, it exports or runs one.

python tests/integration/exported_model.py save tests/fixtures/<name>/model
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import paddle

import paddle_moe_ext as ext
from paddle_moe_ext._call import call, graph_op
from paddle_moe_ext._library import PADDLE_3


@graph_op
def raw_op(operator, **arguments):
    return call(operator, **arguments)


def dropless_ops(x, scores, weights, expert_id):
    plain = ext.moe_dispatch(x, expert_id, 4)
    rows, index, _, row_weights = ext.moe_dispatch(x, expert_id, 4, weights)
    y = ext.moe_combine_no_weight(plain.rows + rows * row_weights.unsqueeze(1), index)

    by_rank, kept, index, _, _ = ext.moe_gate_dispatch_permute(x, scores, None, 2, 3, 2)
    y = y + ext.moe_combine(by_rank.reshape([-1, 4]), kept, index.transpose([1, 0]))
    slots = {"combine_weight": kept, "scatter_index": index.transpose([1, 0]), "epsilon": 0.0}
    (spread,) = raw_op("moe_combine_no_weight_grad", x=by_rank.reshape([-1, 4]), y_grad=x, **slots)
    y = y + ext.moe_combine_no_weight(spread, slots["scatter_index"])

    routing = expert_id, weights, 4, [], 2, True, False, False, 24
    rows, row_map, probs, _ = ext.moe_permute(x, None, *routing)
    y = y + ext.moe_unpermute(rows, row_map, expert_id, probs, -1, 4)[0]
    y = y + ext.moe_unpermute(rows, row_map, expert_id, probs, -1, 4, True, True)[0]
    y = y + ext.moe_unpermute(rows, row_map, expert_id, probs.detach(), -1, 4, True, True)[0]
    if PADDLE_3:  # for FP8
        wide = x.tile([1, 32])
        fp8, scale, *_ = ext.moe_gate_dispatch_and_quant(wide, x[:, :1], None, 1, 9, False, True)
        rows, _, _, scales = ext.moe_permute(fp8, scale, *routing)
        restored = rows.astype("float32")[:, :4] * scales
        y = y + ext.moe_unpermute(restored, row_map, expert_id, probs, -1, 4)[0]
    return y


def expert_ops(x, scale, weights, expert_id):
    """The gates are 0 or far from it, where silu is exact on every processor."""
    signs = (paddle.arange(4 * 4 * 4, dtype="float32") % 3 - 1).reshape([4, 4, 4])
    gate_up = signs * paddle.to_tensor([1024.0, 1024.0, 1.0, 1.0])
    down, bias = signs[:, :2] / 1024, signs[:, 0]
    y = ext.moe_experts(x, expert_id, weights, gate_up, down * scale)
    y = y + ext.moe_experts(x, expert_id, weights.detach(), gate_up.unbind(), down)
    y = y + ext.moe_experts(x.detach(), expert_id, weights, gate_up, down)
    y = y + ext.moe_experts(x, expert_id, weights, gate_up, down, down_bias=bias.unbind())

    # Only dygraph calls the first op, for transposed views, and only float16 calls the second.
    rows, index, counts, _ = ext.moe_dispatch(x, expert_id, 4)
    stacked = {"counts": counts, "listed_weights": 0, "listed_biases": 0}
    for matrices in signs, signs * scale:
        (rows,) = raw_op("transposed_matmul", rows=rows, parameters=[matrices], **stacked)
    inner, outer = raw_op("split_weights", weights=weights)
    return y + ext.moe_combine(rows, inner * outer, index)


def router_ops(x):
    """The logits are all 0, so that the weights are exact."""
    bias = paddle.arange(4, dtype="float32")
    options = {"score": "sigmoid", "scale": 2, "num_groups": 2, "kept_groups": 1}
    _, weights = ext.moe_route(x - x.detach(), 2, bias=bias, mask=x[:, 0] > 0, **options)
    activated = ext.GLU("relu", limit=1, up_shift=1, interleaved=True)(x)
    return paddle.concat([ext.moe_route(x - x.detach(), 2)[1], weights * activated], axis=1)


class EveryOp(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        start = paddle.nn.initializer.Assign(np.float32([1, 2, -1, 0.5]))
        self.scale = self.create_parameter([4], default_initializer=start)

    def forward(self, x):
        bias = paddle.arange(4, dtype="float32") / 8
        rows, weights, index, _, expert_id = ext.moe_gate_dispatch(
            x * self.scale, x * x, bias, 2, 3, True
        )
        index = index.transpose([1, 0])
        local, local_weights, local_index, *_ = ext.moe_gate_dispatch_partial_nosoftmaxtopk(
            x, weights, expert_id, 2, 2, 4, False, 1, 4, True
        )
        local_index = local_index.transpose([1, 0])
        return (
            ext.moe_combine_no_weight(rows, index)
            + ext.moe_combine_no_weight(rows, weights, index, 0.5)
            + ext.moe_combine(local, local_weights, local_index)
            + ext.moe_combine(rows, weights.detach(), index)
            + ext.moe_combine(rows.detach(), weights, index)
            + ext.moe_combine_no_weight(rows, weights, index, addend=x)
            + ext.moe_combine(rows, weights, index, addend=x)
            + ext.moe_combine(rows, weights.detach(), index, addend=x)
            + ext.moe_combine(rows.detach(), weights, index, addend=x)
            + dropless_ops(x * self.scale, x * x, weights, expert_id)
            + expert_ops(x, self.scale, weights, expert_id)
            + router_ops(x)
            + ext.moe_combine_no_weight(ext.moe_combine_grad(rows, weights, index, x)[0], index)
        )


def tokens(count):
    """Small multiples of 1/4, so that every result is exact."""
    return (np.arange(count * 4, dtype=np.float32).reshape(count, 4) * 7 % 11 - 3) / 4


def evaluate(model, count):
    x = paddle.to_tensor(tokens(count), stop_gradient=False)
    y = model(x)
    y.sum().backward()
    results = {f"y{count}": y, f"dx{count}": x.grad}
    return {name: value.numpy() for name, value in results.items() if value is not None}


def save(model_class, prefix):
    np.savez(f"{prefix}.npz", **evaluate(model_class(), 3), **evaluate(model_class(), 9))
    paddle.jit.save(model_class(), prefix, [paddle.static.InputSpec([None, 4], "float32")])
    if not PADDLE_3:  # it stores each op's call stack, with the paths of this machine
        graph = Path(f"{prefix}.pdmodel")
        program = paddle.base.core.ProgramDesc(graph.read_bytes())
        for number in range(program.block(0).op_size()):
            program.block(0).op(number).remove_attr("op_callstack")
        graph.write_bytes(program.serialize_to_string())


def main(action, prefix, output=None):
    paddle.set_device("cpu")
    if action == "save":
        save(EveryOp, prefix)
    elif action == "load":
        model = paddle.jit.load(prefix)
        model.train()
        np.savez(output, **evaluate(model, 3), **evaluate(model, 9))
    else:
        serve = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/train_moe.py"))[
            "serve"
        ]
        np.savez(output, y3=serve(prefix, tokens(3)), y9=serve(prefix, tokens(9)))


if __name__ == "__main__":
    main(*sys.argv[1:])
