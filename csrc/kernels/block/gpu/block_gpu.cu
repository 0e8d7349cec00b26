#include "csrc/kernels/block/expert_block.h"
#include "csrc/kernels/common/gpu/launch.cuh"

namespace moe_ext {
namespace gpu {
namespace {

MOE_KERNEL SplitWeightsKernel(SplitWeightsParams params) {
  for (int64_t i = FirstThread(); i < params.count; i += Threads()) SplitWeight(params, i);
}

}  // namespace
}  // namespace gpu

std::shared_ptr<void> ScratchMemory(const GpuContext& context, int64_t bytes) {
  return {gpu::Scratch<char>(context, bytes), [](void*) {}};  // the context owns it
}

void SplitWeights(const GpuContext& context, const SplitWeightsParams& params) {
  gpu::Launch(context, CeilDiv(params.count, gpu::kWarp), gpu::SplitWeightsKernel, params);
}

}  // namespace moe_ext
