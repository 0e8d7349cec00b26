// Page faults on a large fresh CPU output cost more than the kernel that fills it.
#pragma once

#include "csrc/ops/tensor.h"

namespace moe_ext {

constexpr int64_t kHugePageBytes = 2 << 20;

// Takes memory from Paddle's allocator that lies wholly on huge pages, if the system grants them.
struct HugePageAllocator : phi::Allocator {
  AllocationPtr Allocate(size_t bytes) override;
};

}  // namespace moe_ext
