#include <algorithm>
#include <cfloat>
#include <cmath>

#include "csrc/kernels/common/cpu/multiply_add.h"
#include "csrc/kernels/common/cpu/thread_pool.h"
#include "csrc/kernels/packing/packing.h"

namespace moe_ext::cpu {
namespace {

// Columns that are rounded together: long enough runs for the prefetcher, and a group of them is
// still in the cache for its second pass.
constexpr int kStrip = 512;

// The largest float32 that is finite in the narrowest float dtype which holds `magnitude`.
float CeilingFor(float magnitude) {
  constexpr float kFloat16 = 65519, kBFloat16 = 0x1.fefffep127f;
  return magnitude <= kFloat16 ? kFloat16 : magnitude <= kBFloat16 ? kBFloat16 : FLT_MAX;
}

// The levels of one group in each column of a strip.
struct Levels {
  float step[kStrip], lowest[kStrip], highest[kStrip];  // the last two in steps from 0
  uint32_t zero_point[kStrip];

  // For values in [low, high], which includes 0. Returns the scale.
  float Choose(int column, float low, float high, int bits) {
    const double top = (1 << bits) - 1;
    const auto scale = static_cast<float>((double{high} - low) / top);
    const double unit = step[column] = scale > 0 ? scale : 1;
    const double zero = std::min(std::rint(-low / unit), top);
    // Rounding the zero point moves the outermost levels by up to half a step, maybe to infinity.
    const double ceiling = CeilingFor(std::max(-low, high));
    const double reach = top * unit > ceiling ? std::floor(ceiling / unit) : top;
    lowest[column] = static_cast<float>(-std::min(zero, reach));
    highest[column] = static_cast<float>(std::min(top - zero, reach));
    zero_point[column] = static_cast<uint32_t>(zero);
    return scale;
  }
};

using RoundStripLoop = void (*)(const RoundToLevelsParams&, int64_t group, int64_t left);

}  // namespace
}  // namespace moe_ext::cpu

#define MOE_LOOPS "csrc/kernels/packing/cpu/rounding_loops.inc.h"
#include "csrc/kernels/common/cpu/each_isa.inc.h"

namespace moe_ext {
namespace cpu {
namespace {

RoundStripLoop CurrentLoop(DType dtype) { MOE_WITH_CURRENT_ISA(return isa::RoundStripOf(dtype)); }

}  // namespace
}  // namespace cpu

void RoundToLevels(const RoundToLevelsParams& params) {
  const cpu::DefaultFloatMode float_mode;
  const cpu::RoundStripLoop round = cpu::CurrentLoop(params.dtype);
  const int64_t groups = params.scales.rows, strips = CeilDiv(params.weight.columns, cpu::kStrip);
  const int64_t strip_bytes = params.weight.rows / groups * cpu::kStrip * sizeof(float);
  cpu::ParallelFor(groups * strips, strip_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) round(params, i / strips, i % strips * cpu::kStrip);
  });
}

}  // namespace moe_ext
