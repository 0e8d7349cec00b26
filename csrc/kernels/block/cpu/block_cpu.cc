#include "csrc/kernels/block/expert_block.h"
#include "csrc/kernels/common/cpu/block.h"
#include "csrc/kernels/common/cpu/float_mode.h"

namespace moe_ext {

std::shared_ptr<void> ScratchMemory(const CpuContext&, int64_t bytes) {
  const auto block = std::make_shared<cpu::Block>(bytes);
  return {block, block->data()};
}

void SplitWeights(const CpuContext&, const SplitWeightsParams& params) {
  const cpu::DefaultFloatMode float_mode;
  for (int64_t i = 0; i < params.count; ++i) SplitWeight(params, i);
}

}  // namespace moe_ext
