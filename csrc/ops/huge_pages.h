// Page faults on a large fresh CPU output cost more than the kernel that fills it.
#pragma once

#include "csrc/ops/tensor.h"

namespace moe_ext {

constexpr int64_t kHugePageBytes = 2 << 20;

// A tensor from Paddle's allocator that lies wholly on huge pages, if the system grants them.
Tensor EmptyOnHugePages(const Shape& shape, phi::DataType dtype, int64_t bytes);

}  // namespace moe_ext
