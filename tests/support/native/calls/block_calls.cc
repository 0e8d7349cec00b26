#include "csrc/kernels/block/expert_block.h"
#include "tests/support/native/calls/matmul_arguments.h"

namespace moe_ext::testing {

MOE_CALL(ExpertBlock) {
  std::vector<const void*> gate_up, down, biases;
  ExpertBlockParams p;
  call.ReadAll("tokens k experts hidden inner dtype x y", p.tokens, p.k, p.experts, p.hidden,
               p.inner, p.dtype, p.x, p.y);
  call.ReadAll("expert_id id_dtype weight weight_dtype", p.expert_id.data, p.expert_id.dtype,
               p.weight.data, p.weight.dtype);
  call.ReadAll("kind alpha limit up_shift interleaved", p.glu.kind, p.glu.alpha, p.glu.limit,
               p.glu.up_shift, p.glu.interleaved);
  call.ReadAll("down_bias addend counts", p.down_bias, p.addend, p.counts);
  p.gate_up = ReadWeights(call, "gate_up_", gate_up);
  p.down = ReadWeights(call, "down_", down);
  p.gate_up_bias = ReadPerExpert(call, "gate_up_bias", biases);
  ExpertBlock(context, p,
              [&](const GroupedMatmulParams& product) { GroupedMatmul(context, product); });
}

}  // namespace moe_ext::testing
