"""MoE.forward in plain Paddle, with every expert on every token."""

import numpy as np
import paddle
import paddle.nn.functional as F

import paddle_moe_ext as ext
from support import router_reference
from support.operator_table import selector
from support.operator_table.experts import experts, swiglu

# Every option at once.
EVERYTHING = {"hidden": 8, "inner": 6, "num_experts": 8, "k": 3, "shared_inner": 4}
EVERYTHING |= {"expert_bias": True, "router_bias": True, "shared_gate": True}
EVERYTHING |= {"score": "sigmoid", "scale": 2.5, "num_groups": 4, "kept_groups": 2}


def make_layer(**options):
    """The biases, which start at zero, are random too."""
    paddle.seed(0)
    layer = ext.MoE(**EVERYTHING | options)
    for key, tensor in layer.state_dict().items():
        if key.endswith("bias"):
            tensor.set_value((paddle.randn(tensor.shape) / 8).astype(tensor.dtype))
    return layer


def twin(layer, x, mask):
    """For a layer that make_layer made, and a matrix of tokens."""
    logits = x @ layer.router.weight + layer.router.bias
    options = layer.routing | {"bias": layer.router.choice_bias.numpy(), "mask": mask.numpy()}
    ids = router_reference.route(logits.numpy(), np.zeros((len(x), 3)), **options)[0]
    scores = (selector(np.maximum(ids, 0), 8) * F.sigmoid(logits).unsqueeze(1)).sum(-1)
    weights = 2.5 * scores / scores.sum(-1, keepdim=True)
    shared = swiglu(x @ layer.shared_gate_up[0]) @ layer.shared_down[0]
    shared = shared * F.sigmoid(x @ layer.shared_gate) * mask.astype("float32").unsqueeze(1)
    biases = layer.gate_up_bias, layer.down_bias
    y = experts(x, ids, weights, layer.gate_up, layer.down, shared, biases)
    balance = ext.moe_balance_loss(logits, paddle.to_tensor(ids), "sigmoid")
    loss = layer.balance_loss * balance + layer.z_loss * ext.moe_z_loss(logits, mask)
    return y, loss, np.bincount(ids[ids >= 0], minlength=8)
