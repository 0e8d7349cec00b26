"""DeepSeek-V3's router on one thread: sigmoids, a bias, 4 of 8 groups, and 8 of 256 experts."""

import functools

import numpy as np

from harness import case, tables
from harness.case import HOT_LOOP, OURS, Work, Workload
from support import router_reference

GROUPS, KEPT_GROUPS, SCALE = 8, 4, 2.5

# A token's size is that of its logits.
WORKLOADS = [
    Workload(model, tokens, 8, 256, 256, "float32")
    for model, tokens in [("DeepSeek-V3", 4096), (HOT_LOOP, 1)]
]


class Case(case.Case):
    threads, beside_limit = (1,), False

    def __init__(self, workload):
        super().__init__(workload)
        rng = np.random.default_rng(0)
        self.logits = rng.standard_normal((workload.tokens, workload.hidden), np.float32)
        self.bias = rng.standard_normal(workload.hidden, np.float32) / 50
        self.dy = rng.standard_normal((workload.tokens, workload.k), np.float32)
        self.options = {"k": workload.k, "score": "sigmoid", "scale": SCALE}
        self.options |= {"num_groups": GROUPS, "kept_groups": KEPT_GROUPS}

    def work(self):
        logits, slots = self.logits.nbytes, self.dy.nbytes
        return {"forward": Work(logits, 2 * slots), "backward": Work(4 * slots, logits)}

    def wrong_results(self, contestant, results):
        """The first 64 tokens. Wrong ids would show in the weights and in the gradient."""
        arrays = self.logits[:64].astype(np.float64), self.dy[:64]
        expected = router_reference.route(*arrays, bias=self.bias, **self.options)[1:]
        return [
            name
            for name, result, right in zip(("weights", "dlogits"), results, expected, strict=False)
            if not np.allclose(contestant.fetch(result, None)[:64], right, atol=1e-5)
        ]

    def _contestant(self, weights_of):
        from harness import in_paddle

        return in_paddle.contestant(self, weights_of, self.logits, self.bias)

    def ours(self):
        import paddle_moe_ext as ext

        return self._contestant(lambda x, bias: ext.moe_route(x, bias=bias, **self.options)[1])

    def plain(self, top_two):
        """Only the chosen logits are part of the graph, which makes its backward short."""
        import paddle
        from paddle.nn.functional import sigmoid

        left_out = paddle.full([self.workload.tokens, GROUPS], -np.inf)
        zeros = paddle.zeros([self.workload.tokens, KEPT_GROUPS])

        def weights_of(logits, bias):
            biased = (sigmoid(logits.detach()) + bias).reshape([0, GROUPS, -1])
            kept = top_two(biased).topk(KEPT_GROUPS, sorted=False)[1]
            penalty = left_out.put_along_axis(kept, zeros, 1, broadcast=False)
            expert_id = (biased + penalty.unsqueeze(2)).flatten(1).topk(self.workload.k)[1]
            scores = sigmoid(paddle.index_sample(logits, expert_id))
            return scores * (SCALE / scores.sum(1, keepdim=True))

        return self._contestant(weights_of)

    def on_cpu(self):
        return {
            OURS: self.ours,
            "Paddle topk": functools.partial(self.plain, _by_topk),
            "Paddle max": functools.partial(self.plain, _by_max),
        }

    on_paddle_gpu = on_cpu


def _by_topk(biased):
    return biased.topk(2, sorted=False)[0].sum(2)


def _by_max(biased):
    """It misjudges a group whose two best scores are equal."""
    best = biased.max(2, keepdim=True)
    return best.squeeze(2) + (biased - (biased == best).astype("float32") * 9).max(2)


def figures(cases):
    rows = []
    for one in sorted(cases, key=lambda c: c["tokens"]):
        phases = {"forward": "forward", "both": "forward + backward"}
        for phase in [phase for phase in phases if phase in one["results"][OURS]]:
            ms = one["results"][OURS][phase]["ms"]
            speed_up = tables.typical([one], "Paddle", phase)
            rows.append([one["tokens"], phases[phase], tables.number(ms), speed_up])
    return [tables.table(["Tokens", "Pass", "ms", "Against plain Paddle"], rows)]
