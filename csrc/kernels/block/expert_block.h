// moe_experts without a gradient, as a sequence of kernels for either context. They are the kernels
// that the composed form runs, in the same order, so the two give the same bits.
#pragma once

#include <memory>

#include "csrc/kernels/activation/glu_kernel.h"
#include "csrc/kernels/block/split_weights.h"
#include "csrc/kernels/matmul/matmul_kernel.h"
#include "csrc/kernels/routing/dispatch.h"
#include "csrc/kernels/rows/rows_kernel.h"

namespace moe_ext {

struct ExpertBlockParams {
  int64_t tokens = 0, k = 0, experts = 0, hidden = 0;
  int64_t inner = 0;              // I, the width of the activation
  DType dtype = DType::kFloat32;  // of x, y, the addend and the biases
  const void* x = nullptr;        // [tokens, hidden]
  Array expert_id, weight;        // [tokens, k]
  Weights gate_up, down;
  Glu glu;
  PerExpert<const void> gate_up_bias;  // optional, as are the next two
  const void* down_bias = nullptr;     // [experts, hidden]
  const void* addend = nullptr;        // as x
  int64_t* counts = nullptr;           // [experts]: written, for `multiply` to read
  void* y = nullptr;                   // as x
};

// It lasts for the work that is enqueued while the pointer lives.
std::shared_ptr<void> ScratchMemory(const CpuContext& context, int64_t bytes);
std::shared_ptr<void> ScratchMemory(const GpuContext& context, int64_t bytes);

// multiply(GroupedMatmulParams) is GroupedMatmul, or the framework's loop where that is faster.
template <class Context, class Multiply>
void ExpertBlock(const Context& context, const ExpertBlockParams& p, Multiply multiply) {
  const int64_t slots = p.tokens * p.k, weight_bytes = slots * SizeOf(p.weight.dtype);
  const auto matrix = [&](int64_t rows, int64_t columns) {
    return ScratchMemory(context, rows * columns * SizeOf(p.dtype));
  };
  const auto rows = matrix(slots, p.hidden), index = ScratchMemory(context, slots * 4);
  const auto row_weight = ScratchMemory(context, weight_bytes);

  DroplessDispatchParams dispatch;
  dispatch.x = {const_cast<void*>(p.x), p.dtype, p.tokens, p.hidden};
  dispatch.k = p.k;
  dispatch.experts = p.experts;
  dispatch.expert_id = p.expert_id;
  dispatch.weight = p.weight;
  dispatch.y = {rows.get(), p.dtype, slots, p.hidden};
  dispatch.row = static_cast<int32_t*>(index.get());
  dispatch.count = p.counts;
  dispatch.row_weight = row_weight.get();
  const auto row_expert = p.down_bias ? ScratchMemory(context, slots * 4) : nullptr;
  dispatch.row_expert = static_cast<int32_t*>(row_expert.get());
  std::shared_ptr<void> inner_weight, outer_weight;
  if (p.dtype == DType::kFloat16) {
    inner_weight = ScratchMemory(context, weight_bytes);
    outer_weight = ScratchMemory(context, weight_bytes);
    dispatch.weight.data = inner_weight.get();
    SplitWeights(context, {slots, p.weight.dtype, p.weight.data, p.weight.data, inner_weight.get(),
                           outer_weight.get()});
  }
  DroplessDispatch(context, dispatch);

  const auto projected = matrix(slots, 2 * p.inner), activated = matrix(slots, p.inner);
  multiply({{p.counts, p.experts, slots, p.hidden, 2 * p.inner, p.dtype},
            rows.get(),
            p.gate_up,
            p.gate_up_bias,
            projected.get()});
  GatedActivation(
      context, {{slots, p.inner, p.dtype, projected.get(), row_weight.get(), p.weight.dtype, p.glu},
                activated.get()});
  // The experts' outputs take the place of their inputs.
  multiply({{p.counts, p.experts, slots, p.inner, p.hidden, p.dtype},
            activated.get(),
            p.down,
            {},
            rows.get()});

  const auto combine = [&](Slots table, const void* weight, const void* from, const void* addend,
                           void* to) {
    table.weight = weight;
    table.weight_dtype = p.weight.dtype;
    table.weighted = weight != nullptr;
    GatherRows(context, {table, p.dtype, p.hidden, from, to, addend});
  };
  const auto outputs = p.down_bias ? matrix(slots, p.hidden) : rows;
  if (p.down_bias) {  // each row gains its expert's bias, times its weight
    combine({slots, 1, p.experts, row_expert.get(), DType::kInt32}, row_weight.get(), p.down_bias,
            rows.get(), outputs.get());
  }
  combine({p.tokens, p.k, slots, index.get(), DType::kInt32}, outer_weight.get(), outputs.get(),
          p.addend, p.y);
}

}  // namespace moe_ext
