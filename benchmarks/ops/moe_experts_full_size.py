"""The expert block of Qwen3-30B-A3B with all of its experts, for the two GPU commands.

`gpu` has no Paddle, and calls our kernels directly. Decoding is the package's sequence of them. In
training, the package multiplies in a C++ loop over Paddle's matmul. A Python loop over PyTorch's
matmul stands in for it, with the same synchronisations and copies, and more time on the host.
"""

import itertools

import peers
from harness import case
from harness.case import DECODING, OURS, Contestant
from ops import moe_experts
from ops.moe_experts import TORCH, TRAINING
from support import block_calls, glu_reference, kernel_calls, matmul_calls, routing_calls
from support.backends import dtype_code

WORKLOADS = [
    case.Workload(model, tokens, 8, 2048, 128, "bfloat16")
    for model, tokens in [(TRAINING, 8192), (DECODING, 1), (DECODING, 16), (TRAINING, 1024)]
]

SWIGLU = block_calls.SWIGLU | {"kind": glu_reference.KINDS.index("silu")}


def _groups(counts):
    """Reading the counts synchronises."""
    ends = itertools.accumulate(counts.owner.tolist(), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def _host_loop(library, rows, matrices, groups):
    y = library.empty((rows.shape[0], matrices.shape[2]), rows.dtype)
    for group, matrix in zip(groups, matrices, strict=True):
        if group.start < group.stop:
            y.owner[group] = rows.owner[group] @ matrix
    return y


class Block:
    def __init__(self, case, library):
        self.library = library
        arrays = case.x, case.expert_id, case.weights, case.gate_up, case.down, case.dy
        self.x, self.ids, self.weights, self.gate_up, self.down, self.dy = map(
            library.upload, arrays
        )

    def _product(self, rows, weight, counts):
        return _host_loop(self.library, rows, weight.owner, _groups(counts))

    def _product_gradients(self, rows, weight, counts, dy):
        groups, dweight = _groups(counts), self.library.empty(weight.shape, weight.dtype)
        drows = _host_loop(self.library, dy, weight.owner.mT, groups)
        for expert, group in enumerate(groups):
            dweight.owner[expert] = rows.owner[group].T @ dy.owner[group]
        return drows, dweight

    def _glu(self, call, hidden, weights, **buffers):
        sizes = {"rows": hidden.shape[0], "width": hidden.shape[1] // 2}
        dtypes = {"dtype": dtype_code(hidden), "weight_dtype": dtype_code(weights)}
        self.library.call(call, **sizes, **dtypes, **SWIGLU, x=hidden, weight=weights, **buffers)

    def decode(self):
        routed, matrices = (self.x, self.ids, self.weights), (self.gate_up, self.down)
        stored = map(matmul_calls.weights, matrices)
        return block_calls.expert_block(self.library, *routed, *stored, self.down.shape[0])

    def forward(self):
        library, experts = self.library, self.down.shape[0]
        dispatched, routing = routing_calls.dispatch(
            library, self.x, self.ids, experts, self.weights
        )
        rows, index, counts, row_weights = dispatched
        hidden = self._product(rows, self.gate_up, counts)
        activated = library.empty((rows.shape[0], self.down.shape[1]), rows.dtype)
        self._glu("GatedActivation", hidden, row_weights, y=activated)
        self.saved = *dispatched, routing, hidden, activated
        return kernel_calls.gather(library, self._product(activated, self.down, counts), index)

    def backward(self, _):
        library = self.library
        rows, index, counts, row_weights, routing, hidden, activated = self.saved
        doutputs, _ = kernel_calls.spread(library, self.dy, index, rows.shape[0])
        dactivated, ddown = self._product_gradients(activated, self.down, counts, doutputs)
        dhidden, dweights = (library.empty(b.shape, b.dtype) for b in (hidden, row_weights))
        gradients = {"dy": dactivated, "dx": dhidden, "dweight": dweights}
        self._glu("GatedActivationGrad", hidden, row_weights, **gradients)
        drows, dgate_up = self._product_gradients(rows, self.gate_up, counts, dhidden)
        return [*routing_calls.dispatch_grad(library, routing, drows, dweights), dgate_up, ddown]


class Case(moe_experts.Case):
    def kernels(self, library):
        block = Block(self, library)
        phases = (block.forward, block.backward) if self.trains else (block.decode, None)
        return Contestant(*phases, self, library.fetch)

    def on_cpu(self):
        return {}

    def on_gpu(self, library):
        return {
            OURS: lambda: self.kernels(library),
            TORCH: lambda: peers.pytorch_experts.block(self, library.device),
        }
