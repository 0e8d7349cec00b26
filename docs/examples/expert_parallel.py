"""Trains a MoE layer whose experts are split over ranks. See docs/distributed.md to start it."""

import paddle
import paddle.distributed as dist

from paddle_moe_ext import MoE

group = dist.init_parallel_env()
layer = MoE(hidden=16, inner=32, num_experts=4 * group.nranks, k=2, balance_loss=0.01, group=group)
model = paddle.DataParallel(layer)  # averages the router's gradient, and leaves the experts alone
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())

x, losses = paddle.randn([64 + 8 * group.rank, 16]), []
for _ in range(100):
    y, balance, _ = model(x)
    loss = paddle.nn.functional.mse_loss(y, -x)
    (loss + balance).backward()
    optimizer.step()
    optimizer.clear_grad()
    losses.append(loss.item())
print(f"rank {group.rank}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
assert losses[-1] < losses[0] / 10
