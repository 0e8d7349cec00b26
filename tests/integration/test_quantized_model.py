"""A model that holds quantised experts, in static graphs and exported."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.jit.sot.utils import strict_mode_guard

import paddle_moe_ext as ext
from support.runners import PADDLE_3, run_python, static_program

HERE = Path(__file__).parent


class Hybrid(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.router, self.shared = paddle.nn.Linear(16, 4), paddle.nn.Linear(16, 16)
        self.gate_up = ext.quantize_experts(paddle.randn([4, 16, 16]), 4, 8)
        self.down = self.create_parameter([4, 8, 16])

    def forward(self, x):
        weights, expert_id = paddle.topk(self.router(x), 2)
        return ext.moe_experts(
            x, expert_id, weights, self.gate_up, self.down, addend=self.shared(x)
        )


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static(device, full_graph):
    paddle.seed(0)
    model, x = Hybrid(), paddle.randn([5, 16])

    def step():
        model.clear_gradients()
        y = model(x)
        y.square().sum().backward()
        return [y.numpy(), *(parameter.grad.numpy() for parameter in model.parameters())]

    expected = step()
    model = paddle.jit.to_static(model, full_graph=full_graph)
    with strict_mode_guard(PADDLE_3):  # Paddle 2's SOT runs a custom op between two graphs
        actual = step()
    for ours, eager in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, eager, rtol=0, atol=1e-5 * abs(eager).max())


def test_a_static_program_refuses_the_layer():
    layer = ext.QuantizedExperts([2, 8, 4], 4, 8)
    with static_program(), pytest.raises(TypeError, match="to_static"):
        rows, counts = paddle.static.data("x", [-1, 8]), paddle.static.data("n", [2], "int64")
        ext.moe_grouped_matmul(rows, layer, counts)


@pytest.mark.slow
def test_the_predictor_serves_an_exported_block(tmp_path):
    """test_export.py runs the stored ones."""
    prefix, results = tmp_path / "model", tmp_path / "results.npz"
    run_python(HERE / "exported_quantized.py", "block", prefix)
    run_python(HERE / "exported_model.py", "predict", prefix, results)
    actual, expected = np.load(results), np.load(f"{prefix}.npz")
    for name in ("y3", "y9"):
        assert expected[name].any()
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)
    float_bytes = 4 * 4 * (8 * 32 + 16 * 8)
    assert prefix.with_suffix(".pdiparams").stat().st_size < float_bytes / 2
