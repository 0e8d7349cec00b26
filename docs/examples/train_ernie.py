"""Trains a tiny, random ERNIE-4.5 MoE model on the CPU with paddleformers' own code."""

import paddle
import paddleformers.nn.moe.utils
from paddleformers.transformers import Ernie4_5_MoeConfig, Ernie4_5_MoeForCausalLM

from paddle_moe_ext import compat

compat.enable()
paddleformers.nn.moe.utils.async_loader = None  # paddleformers reads this without defining it

paddle.set_device("cpu")
paddle.seed(0)
config = Ernie4_5_MoeConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_nextn_predict_layers=0,
    moe_num_experts=4,
    moe_intermediate_size=16,
    moe_capacity=[2, 2, 2],
    moe_group="dummy",
    fuse_rms_norm=False,
)
model = Ernie4_5_MoeForCausalLM(config)
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
tokens = paddle.randint(3, 64, [2, 17])

losses = []
for _ in range(30):
    loss = model(tokens[:, :-1], labels=tokens[:, 1:])[0]
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < losses[0] / 4
