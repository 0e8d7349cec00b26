#if defined(__aarch64__)
#include <arm_neon.h>

#include <algorithm>

#include "csrc/kernels/cpu/isa.h"

namespace moe_ext::cpu {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Doubles = double __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

inline Floats LoadHalves(const char* p) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const uint8_t*>(p))));
}

inline float16x4_t RoundToHalves(Floats v) { return vcvt_f16_f32(v); }

// Arm cores notice whole-line writes by themselves.
template <class V>
inline void Stream(char* p, V v) {
  memcpy(p, &v, sizeof(v));
}

void Fence() {}

#include "csrc/kernels/cpu/row_loops.inc.h"

}  // namespace

RowLoops NeonLoops(DType dtype) { return VisitFloat(dtype, LoopsOf{}); }

}  // namespace moe_ext::cpu
#endif
