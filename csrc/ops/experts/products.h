// The kernels of matmul_kernel.h, on whichever backend serves them.
#pragma once

#include "csrc/kernels/matmul/matmul_kernel.h"
#include "csrc/paddle/device.h"

namespace moe_ext::experts {

// `counts` is the tensor behind params.groups.
void Multiply(Device& device, const Tensor& counts, const GroupedMatmulParams& params);
void WeightGrad(Device& device, const Tensor& counts, const GroupedWeightGradParams& params);

}  // namespace moe_ext::experts
