#include <cmath>
#include <vector>

#include "csrc/kernels/cpu/isa.h"
#include "csrc/kernels/cpu/thread_pool.h"
#include "csrc/kernels/rows_kernel.h"

namespace moe_ext {

void GatherRows(const CpuContext&, const GatherRowsParams& p) {
  const Slots& slots = p.slots;
  if (slots.tokens == 0 || p.hidden == 0) return;
  const cpu::DefaultFloatMode float_mode;
  const cpu::RowLoops loops = cpu::CurrentLoops(p.dtype);
  const int64_t row_bytes = p.hidden * SizeOf(p.dtype);
  const cpu::RowMode mode{slots.weighted, cpu::ShouldStream(p.y, slots.tokens, row_bytes)};

  cpu::ParallelFor(slots.tokens, (slots.k + 1) * row_bytes, [&](int64_t begin, int64_t end) {
    std::vector<cpu::Source> sources(slots.k);
    for (int64_t token = begin; token < end; ++token) {
      int64_t live = 0;
      bool bad = false;
      for (int64_t j = 0; j < slots.k; ++j) {
        const Slot slot = DecodeSlot(slots, token * slots.k + j);
        bad |= slot.row == kBadSlot;
        if (slot.row < 0) continue;
        sources[live++] = {static_cast<const char*>(p.x) + slot.row * row_bytes, slot.factor};
      }
      char* out = static_cast<char*>(p.y) + token * row_bytes;
      if (bad) {
        for (int64_t column = 0; column < p.hidden; ++column) StoreFloat(out, p.dtype, column, NAN);
      } else {
        loops.sum(sources.data(), live, p.hidden, mode, out);
      }
    }
    loops.fence();
  });
}

}  // namespace moe_ext
