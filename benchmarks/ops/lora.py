"""A training step on frozen 4-bit experts, with and without rank-8 LoRA on both projections."""

import dataclasses
import functools

from harness import tables
from harness.case import OURS
from ops import moe_experts

LORA, RANK = f"{OURS} with LoRA", 8

WORKLOADS = [w for w in moe_experts.WORKLOADS if (w.model, w.tokens) == (moe_experts.TRAINING, 512)]


class Case(moe_experts.Case):
    seconds_each = 6

    def on_cpu(self):
        import paddle_moe_ext as ext
        from harness import in_paddle

        frozen = [ext.quantize_experts(in_paddle.tensor(w)) for w in (self.gate_up, self.down)]
        # The results are checked against these. A new LoRA adds 0, and takes as long as any other.
        self.gate_up, self.down = (w.dequantize(self.workload.dtype).numpy() for w in frozen)

        def contestant(layers):
            def block(x, weights, *rest):
                return ext.moe_experts(x, rest[-1], weights, *layers)

            factors = [factor for layer in layers for factor in layer.parameters()]
            arrays = self.x, self.weights, *factors, self.expert_id
            made = in_paddle.contestant(self, block, *arrays, trainable=len(arrays) - 1)
            return dataclasses.replace(made, backward=lambda y: made.backward(y)[:2])

        return {
            OURS: functools.partial(contestant, frozen),
            LORA: lambda: contestant([ext.LoRAExperts(layer, RANK) for layer in frozen]),
        }

    on_paddle_gpu = on_cpu


def figures(cases):
    rows = [
        [
            one["dtype"],
            tables.number(one["results"][OURS]["both"]["ms"]),
            tables.typical([one], LORA, "both"),
        ]
        for one in cases
    ]
    return [tables.table(["Tokens' dtype", "Frozen, ms", "With LoRA"], rows)]
