#include "tests/support/native/calls/matmul_arguments.h"

namespace moe_ext::testing {

MOE_CALL(GroupedMatmul) {
  std::vector<const void*> weights, biases;
  GroupedMatmulParams p;
  p.groups = ReadGroups(call);
  p.weight = ReadWeights(call, "", weights);
  p.bias = ReadPerExpert(call, "bias", biases);
  call.ReadAll("x y", p.x, p.y);
  GroupedMatmul(context, p);
}

MOE_CALL(Expand) {
  std::vector<const void*> weights;
  ExpandParams p{ReadWeights(call, "", weights)};
  call.ReadAll("first_expert end_expert dtype out", p.first_expert, p.end_expert, p.dtype, p.out);
  Expand(context, p);
}

}  // namespace moe_ext::testing
