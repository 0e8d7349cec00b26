"""The operators, with the signatures of paddle.incubate.nn.functional."""

from .glu import GLU
from .moe_combine import moe_combine
from .moe_combine_grad import moe_combine_grad
from .moe_combine_no_weight import moe_combine_no_weight
from .moe_dispatch import moe_dispatch
from .moe_experts import moe_experts
from .moe_gate_dispatch import moe_gate_dispatch
from .moe_gate_dispatch_and_quant import moe_gate_dispatch_and_quant
from .moe_gate_dispatch_partial import moe_gate_dispatch_partial_nosoftmaxtopk
from .moe_gate_dispatch_permute import moe_gate_dispatch_permute
from .moe_grouped_matmul import moe_grouped_matmul
from .moe_permute import moe_permute
from .moe_route import moe_route
from .moe_unpermute import moe_unpermute
from .router_losses import moe_balance_loss, moe_z_loss

__all__ = [
    "GLU",
    "moe_balance_loss",
    "moe_combine",
    "moe_combine_grad",
    "moe_combine_no_weight",
    "moe_dispatch",
    "moe_experts",
    "moe_gate_dispatch",
    "moe_gate_dispatch_and_quant",
    "moe_gate_dispatch_partial_nosoftmaxtopk",
    "moe_gate_dispatch_permute",
    "moe_grouped_matmul",
    "moe_permute",
    "moe_route",
    "moe_unpermute",
    "moe_z_loss",
]
