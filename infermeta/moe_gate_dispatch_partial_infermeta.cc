#include "infermeta/moe_gate_dispatch_partial_infermeta.h"

#include "infermeta/dispatch_checks.h"

namespace moe_ext {

Inferred MoeGateDispatchPartialInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                         const MetaTensor& expert_id, int64_t k, int64_t capacity,
                                         int64_t num_experts, bool use_pad,
                                         int64_t expert_start_index, int64_t expert_end_index,
                                         bool reverse_token_drop) {
  Checker check;
  check.InRange("num_experts", num_experts, 0, kUnknown, "");
  const int64_t tokens = CheckDispatch(check, x, k, capacity, num_experts);
  const Shape slots{tokens, k};
  check.Floating("combine_weights", combine_weights);
  check.Shaped("combine_weights", combine_weights, "[S, k]", slots);
  check.Integer("expert_id", expert_id);
  check.Shaped("expert_id", expert_id, "[S, k]", slots);
  check.InRange("expert_end_index", expert_end_index, 0, num_experts, "num_experts");
  check.InRange("expert_start_index", expert_start_index, 0, expert_end_index, "expert_end_index");
  if (reverse_token_drop && use_pad) check.Fail("reverse_token_drop needs use_pad=False");

  const int64_t rows =
      use_pad ? PaddedRows(check, expert_end_index - expert_start_index, capacity) : kUnknown;
  const MetaTensor y{{rows, x.dim(1)}, x.dtype}, per_expert{{num_experts}, "int64"};
  return check.Return({y,
                       {slots, combine_weights.dtype},
                       {{k, tokens}, "int32"},
                       {{rows}, "int32"},
                       per_expert,
                       per_expert,
                       {slots, "int32"},
                       ShapeCarrier(y),
                       ShapeCarrier(combine_weights)});
}

}  // namespace moe_ext
