"""Trains a small MoE layer on the CPU, exports it, and serves it from the predictor."""

import tempfile
from pathlib import Path

import numpy as np
import paddle
import paddle.inference
import paddle.nn.functional as F

from paddle_moe_ext import moe_combine, moe_gate_dispatch


class MoE(paddle.nn.Layer):
    def __init__(self, hidden, experts, k, capacity):
        super().__init__()
        self.hidden, self.num_experts, self.k, self.capacity = hidden, experts, k, capacity
        self.gate = paddle.nn.Linear(hidden, experts, bias_attr=False)
        spread = paddle.nn.initializer.Normal(std=hidden**-0.5)
        self.up = self.create_parameter([experts, hidden, 2 * hidden], default_initializer=spread)
        self.down = self.create_parameter([experts, 2 * hidden, hidden], default_initializer=spread)

    def experts(self, rows):
        batches = rows.reshape([self.num_experts, self.capacity, self.hidden])
        return paddle.bmm(F.silu(paddle.bmm(batches, self.up)), self.down).flatten(0, 1)

    def forward(self, x):
        probability = F.softmax(self.gate(x))
        rows, weights, index, _, _ = moe_gate_dispatch(
            x, probability, None, self.k, self.capacity, use_pad=True
        )
        return moe_combine(self.experts(rows), weights, index.transpose([1, 0]))


def train(model, x, target, steps=200):
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    losses = []
    for _ in range(steps):
        loss = F.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


def serve(prefix, tokens):
    graph = Path(f"{prefix}.json")  # Paddle 2 writes .pdmodel instead
    graph = graph if graph.exists() else graph.with_suffix(".pdmodel")
    config = paddle.inference.Config(str(graph), f"{prefix}.pdiparams")
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(tokens)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def main():
    paddle.set_device("cpu")
    paddle.seed(0)
    model = MoE(hidden=16, experts=4, k=2, capacity=160)
    x = paddle.randn([256, 16])
    losses = train(model, x, target=paddle.tanh(x @ paddle.randn([16, 16]) / 4))
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    assert losses[-1] < losses[0] / 10

    with tempfile.TemporaryDirectory() as directory:
        expected = model(x[:100]).numpy()
        paddle.jit.save(model, f"{directory}/moe", [paddle.static.InputSpec([None, 16], "float32")])
        served = serve(f"{directory}/moe", x[:100].numpy())
    np.testing.assert_allclose(served, expected, rtol=1e-5, atol=1e-6)
    print("the predictor gives the same outputs")


if __name__ == "__main__":
    main()
