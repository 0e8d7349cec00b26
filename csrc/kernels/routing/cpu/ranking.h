// What ranking.inc.h needs, and what must be compiled for no particular instruction set.
#pragma once

#include <algorithm>
#include <functional>

#include "csrc/kernels/common/cpu/small_array.h"
#include "csrc/kernels/routing/top_k.h"

namespace moe_ext::cpu {

constexpr int64_t kBytesPerScore = 16;  // ranking a score takes as long as moving this much

__attribute__((noinline)) inline void SortBestFirst(int64_t* keys, int64_t k, int64_t count) {
  std::partial_sort(keys, keys + k, keys + count, std::greater<>());
}

}  // namespace moe_ext::cpu
