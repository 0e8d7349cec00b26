// Splits each routing weight into two factors, so that float16 experts do not overflow on the way.
// The inner one, at most 1 in magnitude, scales the activation, and the outer one, at least 1, the
// expert's output. Whichever way the weight goes, nothing grows before it has to.
#pragma once

#include "csrc/kernels/common/context.h"
#include "csrc/kernels/common/dtype.h"

namespace moe_ext {

// outer = max(|weight|, 1), and inner = value / outer. `value` is the weight itself in forward, and
// the inner factor's gradient in backward.
struct SplitWeightsParams {
  int64_t count = 0;
  DType dtype = DType::kFloat32;
  const void* weight = nullptr;
  const void* value = nullptr;
  void* inner = nullptr;
  void* outer = nullptr;  // optional
};

MOE_HOST_DEVICE void SplitWeight(const SplitWeightsParams& p, int64_t i) {
  const double weight = LoadFloat(p.weight, p.dtype, i);
  const double outer = weight > 1 ? weight : weight < -1 ? -weight : 1;
  StoreFloat(p.inner, p.dtype, i, LoadFloat(p.value, p.dtype, i) / outer);
  if (p.outer != nullptr) StoreFloat(p.outer, p.dtype, i, outer);
}

void SplitWeights(const CpuContext& context, const SplitWeightsParams& params);
void SplitWeights(const GpuContext& context, const SplitWeightsParams& params);

}  // namespace moe_ext
