"""The Triton kernels of SonicMoE, Liger-Kernel and TransformerEngine, called as peers."""

import importlib
import importlib.util
import os
import sys
import types

import numpy as np
import torch

from contest import Contestant
from torch_contestants import fetch, to_torch


def _load(module):
    """Imports one file without its packages' __init__, which want CUTLASS or compiled parts."""
    parts = module.split(".")
    for depth in range(1, len(parts)):
        name = ".".join(parts[:depth])
        if name not in sys.modules:
            spec = importlib.util.find_spec(name)
            if spec is None:
                raise ModuleNotFoundError(f"{name} is not installed")
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = spec.submodule_search_locations
    loaded = importlib.import_module(module)
    if os.environ.get("TRITON_INTERPRET"):  # the interpreter cannot time configurations
        for kernel in list(vars(loaded).values()):
            if type(kernel).__name__ == "Autotuner":
                kernel.configs = kernel.configs[:1]
    return loaded


def _live(inputs):
    return np.full(inputs.index.shape, True) if inputs.weight is None else inputs.weight != 0


def sonic_moe(device, inputs):
    # The kernel's file takes only this from a module that imports CUTLASS.
    sys.modules["sonicmoe.utils"] = types.SimpleNamespace(
        get_powers_of_2=lambda low, high: [2**n for n in range(32) if low <= 2**n <= high]
    )
    combine = _load(
        "sonicmoe.functional.reduction_over_k_gather"
    ).token_gather_and_sum_varlen_K_triton
    w, live = inputs.workload, _live(inputs)
    offsets = np.concatenate([[0], live.sum(1).cumsum()]).astype(np.int32)
    x, index, offsets = (to_torch(a, device) for a in (inputs.x, inputs.index[live], offsets))
    ragged = not live.all()

    def forward():
        y = x.new_empty(w.tokens, w.hidden)
        combine(x, None, y, index, offsets, w.tokens, w.k, w.hidden, ragged)
        return y

    return Contestant(forward, None, fetch)


def liger(device, inputs):
    _load("liger_kernel.ops.fused_moe_kernels")  # where its autotuners are
    combine, w = _load("liger_kernel.ops.fused_moe")._token_aggregation, inputs.workload
    arrays = inputs.x, _live(inputs).astype(np.float32).ravel(), inputs.index.ravel()
    tensors = [to_torch(array, device) for array in arrays]
    return Contestant(lambda: combine(*tensors, w.tokens, w.k, w.hidden), None, fetch)


def transformer_engine(device, inputs):
    kernels = _load("transformer_engine.common.triton.permutation")
    w, live = inputs.workload, _live(inputs)
    # Per token: its live rows first, then as many expert ids (unused here), then the live count.
    rows = np.take_along_axis(inputs.index, np.argsort(~live, axis=1, kind="stable"), axis=1)
    table = np.hstack([rows, 0 * rows, live.sum(1, keepdims=True)]).astype(np.int32)
    x, dy, table = (to_torch(array, device) for array in (inputs.x, inputs.dy, table))
    make_dx = torch.empty_like if live.all() else torch.zeros_like

    def launch(kernel, source, out):
        given = {
            "input_ptr": source,
            "output_ptr": out,
            "row_id_map_ptr": table,
            "stride_row_id_map_token": table.stride(0),
            "stride_row_id_map_expert": 1,
            "num_experts": w.k,
            "hidden_size": w.hidden,
        }
        for side in ("input", "output"):
            given |= {f"stride_{side}_token": w.hidden, f"stride_{side}_hidden": 1}
        # The rest switch on features that a plain combine does not use.
        names = [name for name in kernel.arg_names if name != "BLOCK_SIZE"]
        arguments = {name: given.get(name, False if name.isupper() else None) for name in names}
        kernel[lambda meta: (w.tokens, -(-w.hidden // meta["BLOCK_SIZE"]))](**arguments)
        return out

    return Contestant(
        lambda: launch(kernels._unpermute_kernel, x, torch.empty_like(dy)),
        lambda _: [launch(kernels._permute_kernel, dy, make_dx(x))],
        fetch,
    )
