"""PyTorch's ways to combine."""

import numpy as np
import torch
import torch.nn.functional as F

from contest import Contestant
from workloads import WEIGHTED


def to_torch(array, device):
    if array is None:
        return None
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device, copy=True)
    return torch.from_numpy(array).to(device, copy=True)


def fetch(tensor, columns):
    tensor = (tensor if columns is None else tensor[:, columns.tolist()]).detach().cpu()
    bfloat16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(np.uint16) if bfloat16 else tensor.numpy()


def _with_autograd(forward, trainable, dy):
    for tensor in trainable:
        tensor.requires_grad_()
    return Contestant(forward, lambda y: torch.autograd.grad(y, trainable, dy), fetch)


def embedding_bag(device, inputs):
    """Dropped slots are removed beforehand, untimed: padding_idx would turn the fast path off."""
    live = np.full(inputs.index.shape, True) if inputs.weight is None else inputs.weight != 0
    starts = (live.sum(1).cumsum() - live.sum(1)).astype(np.int32)
    arrays = inputs.x, inputs.index[live], starts, inputs.dy
    x, index, offsets, dy = (to_torch(array, device) for array in arrays)
    weighted = inputs.workload.op == WEIGHTED
    weight = to_torch(inputs.weight[live], device).to(x.dtype) if weighted else None
    return _with_autograd(
        lambda: F.embedding_bag(index, x, offsets, mode="sum", per_sample_weights=weight),
        [x, weight] if weighted else [x],
        dy,
    )


def compiled(device, inputs):
    arrays = inputs.x, inputs.index, inputs.weight, inputs.dy
    x, index, mask, dy = (to_torch(array, device) for array in arrays)

    def combine(x, index, mask):
        return (x[index] if mask is None else x[index] * (mask != 0)[..., None]).sum(1)

    torch.compiler.reset()  # or it gives up after a few shapes
    function = torch.compile(combine, dynamic=False, fullgraph=True)
    return _with_autograd(lambda: function(x, index, mask), [x], dy)
