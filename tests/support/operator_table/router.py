import numpy as np
import paddle.nn.functional as F

import paddle_moe_ext as ext
from support.operator_table import Row, quarters, selector
from support.operator_table.experts import DOWN, GATE_UP, TOKENS, experts, with_known_experts

# No two of a token are equal.
LOGITS = (
    np.float32(np.random.default_rng(0).permuted(np.tile(np.arange(8), (4, 1)), axis=1) - 3) / 4
)
BIAS = np.arange(8, dtype=np.float32) % 3 / 7
MASK = np.array([1, 0, 1, 1])  # as integers, since the suite adds each input to itself
EXPERT_ID = np.array([[0, 7], [-1, -1], [3, -1], [7, 2]])
GPT_OSS = ext.GLU(alpha=1.702, limit=0.875, up_shift=1, interleaved=True)


def chosen(scores, ids):
    return (selector(ids, 8) * scores.unsqueeze(-2)).sum(-1)


def softmax_route(logits):
    ids = logits.topk(2)[1]
    return ids.detach().astype("int32"), chosen(F.softmax(logits), ids)


def grouped_route(logits, bias, mask):
    scores = F.sigmoid(logits)
    biased = (scores + bias).detach().reshape([4, 4, 2])
    kept = selector(biased.sum(-1).topk(2)[1], 4).sum(1).unsqueeze(-1)
    ids = (biased - 9 * (1 - kept)).flatten(1).topk(3)[1]
    weights = 2.5 * chosen(scores, ids) / chosen(scores, ids).sum(-1, keepdim=True)
    mask = mask.unsqueeze(-1)
    return ((ids + 1) * mask - 1).astype("int32"), weights * mask.astype("float32")


def balance_loss(logits, ids):
    scores, slots = F.sigmoid(logits), selector(ids, 8).sum([0, 1])
    live = (ids >= 0).any(-1, keepdim=True).astype("float32")
    mean_scores = (live * scores / scores.sum(-1, keepdim=True)).sum(0) / live.sum()
    return 8 * (slots / slots.sum() * mean_scores).sum(keepdim=True)


def z_loss(logits, mask):
    mask = mask.astype("float32")
    return (logits.exp().sum(-1).log() ** 2 * mask).sum(keepdim=True) / mask.sum()


def gpt_oss(hidden):
    gate, up = hidden[..., 0::2].clip(max=0.875), hidden[..., 1::2].clip(-0.875, 0.875)
    return gate * F.sigmoid(1.702 * gate) * (up + 1)


def gelu(hidden):
    gate, up = hidden.chunk(2, -1)
    return F.gelu(gate) * up


GELU = ext.GLU("gelu")

ROWS = [
    Row(
        "route",
        ext.moe_route,
        {"logits": LOGITS.reshape(2, 2, 8)},
        lambda logits: ext.moe_route(logits, 2, normalize=False),
        softmax_route,
        dtype_groups=[["logits"]],
        second_order=False,
    ),
    Row(
        "route-groups-bias-mask",
        ext.moe_route,
        {"logits": LOGITS, "bias": BIAS, "mask": MASK},
        lambda logits, bias, mask: ext.moe_route(
            logits,
            3,
            score="sigmoid",
            scale=2.5,
            bias=bias,
            num_groups=4,
            kept_groups=2,
            mask=mask > 0,
        ),
        grouped_route,
        frees={"bias": []},
        dtype_groups=[["logits"]],
        second_order=False,
    ),
    Row(
        "balance_loss",
        ext.moe_balance_loss,
        {"logits": LOGITS, "expert_id": EXPERT_ID},
        lambda logits, ids: ext.moe_balance_loss(logits.reshape([-1, 8]), ids, "sigmoid").reshape(
            [1]
        ),
        balance_loss,
        dtype_groups=[["logits"]],
        plain_backward=True,
    ),
    Row(
        "z_loss",
        ext.moe_z_loss,
        {"logits": LOGITS, "mask": MASK},
        lambda logits, mask: ext.moe_z_loss(logits, mask > 0).reshape([1]),
        z_loss,
        dtype_groups=[["logits"]],
        plain_backward=True,
    ),
    Row(
        "glu",
        ext.GLU,
        {"hidden": quarters(1, 2, 3, 6)},
        lambda hidden: GPT_OSS(hidden),
        gpt_oss,
        dtype_groups=[["hidden"]],
        second_order=False,
    ),
    Row(
        "glu-in-experts",
        ext.moe_experts,
        TOKENS | {"gate_up": GATE_UP, "down": DOWN},
        lambda x, ids, weights, gate_up, down: ext.moe_experts(
            x, ids, weights, with_known_experts(gate_up), down, activation=GELU
        ),
        lambda *inputs: experts(*inputs, activation=gelu),
        frees={"x": []},
        second_order=False,
    ),
]
