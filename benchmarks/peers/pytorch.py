"""The token operators in PyTorch."""

import numpy as np
import torch
import torch.nn.functional as F

from harness.case import DECODING, HOT_LOOP, Contestant


def to_torch(array, device):
    if array is None:
        return None
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device, copy=True)
    return torch.from_numpy(array).to(device, copy=True)


def fetch(tensor, columns):
    if tensor.element_size() == 1:  # NumPy has no FP8
        tensor = tensor.view(torch.uint8)
    tensor = (tensor if columns is None else tensor[:, columns.tolist()]).detach().cpu()
    bfloat16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(np.uint16) if bfloat16 else tensor.numpy()


def contestant(case, device, function, *arrays, trainable=1):
    """As in_paddle.contestant, on PyTorch's tensors."""
    tensors = [to_torch(array, device) for array in arrays]
    made = Contestant(lambda: function(*tensors), None, case, fetch)
    if case.workload.model == HOT_LOOP:
        return made.in_hot_loop()
    if trainable and case.workload.model != DECODING:
        leaves, dy = [t.requires_grad_() for t in tensors[:trainable]], to_torch(case.dy, device)
        made.backward = lambda y: torch.autograd.grad(y, leaves, dy)
    return made


def compile_once(function):
    """Once per shape, however many contestants ask, and for as many shapes as there are."""
    torch._dynamo.config.cache_size_limit = 256
    return torch.compile(function, dynamic=False, fullgraph=True)


def embedding_bag(case, device):
    """Dropped slots are removed beforehand, untimed: padding_idx would turn the fast path off."""
    counts = case.live.sum(1)
    starts = (counts.cumsum() - counts).astype(np.int32)
    weight = case.cast(case.weight[case.live]) if case.weighted else None

    def function(x, weight, index, offsets):
        return F.embedding_bag(index, x, offsets, mode="sum", per_sample_weights=weight)

    arrays = case.x, weight, case.index[case.live], starts
    return contestant(case, device, function, *arrays, trainable=1 + case.weighted)


def _combine(x, factor, index):
    return (x[index] if factor is None else x[index] * factor[..., None]).sum(1).to(x.dtype)


def compiled_combine(case, device):
    factor = case.weight if case.weighted or case.weight is None else case.live
    arrays = case.x, factor, case.index
    return contestant(case, device, compile_once(_combine), *arrays, trainable=1 + case.weighted)


def _gate_dispatch(x, probability, k, capacity):
    """Without a step that reads a size back from the device."""
    expert, slot = probability.topk(k).indices.T.flatten().sort(stable=True)
    starts = torch.searchsorted(expert, torch.arange(probability.shape[1] + 1, device=x.device))
    position = (starts[:-1, None] + torch.arange(capacity, device=x.device)).flatten()
    used = position < starts[1:].repeat_interleave(capacity)
    token = slot[position.clamp(max=len(slot) - 1)] % len(x)
    return torch.where(used[:, None], x[token], 0)


def _gate_dispatch_unpadded(x, probability, k, _capacity):
    """For a capacity that drops nothing."""
    return x[probability.topk(k).indices.flatten().argsort(stable=True) // k]


def _dispatch(x, expert_id):
    return x[expert_id.flatten().argsort(stable=True) // expert_id.shape[1]]


def dispatch(case, device, compiled=False):
    function = compile_once(_dispatch) if compiled else _dispatch
    return contestant(case, device, function, case.x, case.expert_id)


def gate_dispatch(case, device, compiled=False):
    function = _gate_dispatch if case.padded else _gate_dispatch_unpadded
    function = compile_once(function) if compiled else function
    settings = case.workload.k, case.capacity
    return contestant(
        case, device, lambda *tensors: function(*tensors, *settings), case.x, case.probability
    )
