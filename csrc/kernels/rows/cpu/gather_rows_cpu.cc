#include <algorithm>
#include <cmath>

#include "csrc/kernels/common/cpu/small_array.h"
#include "csrc/kernels/common/cpu/thread_pool.h"
#include "csrc/kernels/rows/cpu/row_loops.h"
#include "csrc/kernels/rows/rows_kernel.h"

namespace moe_ext {
namespace {

constexpr int64_t kHasBadSlot = -1;

// Lists the rows that a token adds up. Returns their number, or kHasBadSlot.
int64_t ListRows(const GatherRowsParams& p, int64_t row_bytes, int64_t token,
                 cpu::Source* sources) {
  int64_t count = 0;
  const auto add = [&](const void* matrix, int64_t row, double factor) {
    const char* at = static_cast<const char*>(matrix) + row * row_bytes;
    sources[count++] = {at, factor, at};
  };
  for (int64_t j = 0; j < p.slots.k; ++j) {
    const Slot slot = DecodeSlot(p.slots, token * p.slots.k + j);
    if (slot.row == kBadSlot) return kHasBadSlot;
    if (slot.row != kDeadSlot) add(p.x, slot.row, slot.factor);
  }
  if (p.addend != nullptr) add(p.addend, token, 1);
  return count;
}

}  // namespace

void GatherRows(const CpuContext&, const GatherRowsParams& p) {
  const Slots& slots = p.slots;
  if (slots.tokens == 0 || p.hidden == 0) return;
  const cpu::DefaultFloatMode float_mode;
  const cpu::RowLoops loops = cpu::CurrentLoops(p.dtype);
  const int64_t row_bytes = p.hidden * SizeOf(p.dtype), most_rows = slots.k + 1;
  const cpu::RowMode mode{slots.weighted, cpu::ShouldStream(p.y, slots.tokens, row_bytes)};

  cpu::ParallelFor(slots.tokens, most_rows * row_bytes, [&](int64_t begin, int64_t end) {
    cpu::SmallArray<cpu::Source, 2 * cpu::kUsualSlots> lists(2 * most_rows);
    cpu::Source *sources = lists.data(), *upcoming = sources + most_rows;
    int64_t upcoming_count = ListRows(p, row_bytes, begin, upcoming);
    for (int64_t token = begin; token < end; ++token) {
      const int64_t count = upcoming_count;
      std::swap(sources, upcoming);
      if (token + 1 < end) {
        upcoming_count = ListRows(p, row_bytes, token + 1, upcoming);
        for (int64_t i = 0; i < std::min(count, upcoming_count); ++i) {
          sources[i].next = upcoming[i].row;
        }
      }
      char* out = static_cast<char*>(p.y) + token * row_bytes;
      if (count != kHasBadSlot) {
        loops.sum(sources, count, p.hidden, mode, out);
      } else {
        for (int64_t column = 0; column < p.hidden; ++column) StoreFloat(out, p.dtype, column, NAN);
      }
    }
    loops.fence();
  });
}

}  // namespace moe_ext
