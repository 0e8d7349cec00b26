"""The expert operators in PyTorch."""

import numpy as np
import torch
import torch.nn.functional as F

from peers.pytorch import contestant
from support import reference


def _block(x, weights, gate_up, down, expert_id):
    """No step reads a size back from the device, as bincount would."""
    owners, slots = expert_id.flatten().sort(stable=True)
    tokens = slots // expert_id.shape[1]
    experts = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(owners, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[tokens], gate_up, ends).chunk(2, -1)
    outputs = torch._grouped_mm(F.silu(gate) * up * weights.flatten()[slots, None], down, ends)
    return torch.zeros_like(x).index_add_(0, tokens, outputs)


def block(case, device):
    weights = reference.cast(case.weights, case.workload.dtype)
    arrays = case.x, weights, case.gate_up, case.down, case.expert_id
    return contestant(case, device, _block, *arrays, trainable=4 * case.trains)


def grouped_matmul(case, device):
    arrays = case.rows, case.gate_up, case.counts.cumsum(dtype=np.int32)
    return contestant(case, device, torch._grouped_mm, *arrays, trainable=0)
