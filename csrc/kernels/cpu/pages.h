// Page faults on a fresh output cost more than the kernel that fills it.
#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace moe_ext::cpu {

constexpr int64_t kHugePageBytes = 2 << 20;

// Asks for one fault per huge page. Only advice: the kernel may decline.
inline void AdviseHugePages(void* data, int64_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePageBytes - 1) & -kHugePageBytes;
  const uintptr_t end = (start + bytes) & -kHugePageBytes;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace moe_ext::cpu
