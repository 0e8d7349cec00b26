// Compiles the file that MOE_LOOPS names once per instruction set. Include this last, after all
// that the loops need, and reach them through MOE_WITH_CURRENT_ISA. They are written on:
//   Floats, Doubles, Words              one register of float, double, uint32_t
//   LoadHalves(p), RoundToHalves(v)     Float16 <-> Floats
//   LoadBytes(p)                        uint8_t -> Words
//   Stream(p, v), Fence()               a store past the cache, and what completes it
#include "csrc/kernels/common/cpu/isa.h"
#include "csrc/kernels/common/dtype.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define MOE_INLINE inline __attribute__((always_inline))
#define MOE_UNROLL _Pragma("GCC unroll 16")

// clang-format off
namespace moe_ext::cpu {
namespace {

#if defined(__x86_64__)
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,fma")
namespace avx512 {
#include "csrc/kernels/common/cpu/vectors_avx512.inc.h"
#include MOE_LOOPS
}
#pragma GCC pop_options

#pragma GCC push_options
#pragma GCC target("avx2,f16c,fma")
namespace avx2 {
#include "csrc/kernels/common/cpu/vectors_avx2.inc.h"
#include MOE_LOOPS
}
#pragma GCC pop_options

#define MOE_NATIVE_ISA_CASES(...)                                     \
  case Isa::kAvx512: { namespace isa = avx512; __VA_ARGS__; break; }  \
  case Isa::kAvx2: { namespace isa = avx2; __VA_ARGS__; break; }

#elif defined(__aarch64__)
namespace neon {
#include "csrc/kernels/common/cpu/vectors_neon.inc.h"
#include MOE_LOOPS
}

#define MOE_NATIVE_ISA_CASES(...) case Isa::kNeon: { namespace isa = neon; __VA_ARGS__; break; }
#endif

namespace portable {
#include "csrc/kernels/common/cpu/vectors_portable.inc.h"
#include MOE_LOOPS
}

}  // namespace
}  // namespace moe_ext::cpu

// Runs a statement in which the namespace `isa` holds the loops of the current instruction set.
#define MOE_WITH_CURRENT_ISA(...)                        \
  switch (CurrentIsa()) {                                \
    MOE_NATIVE_ISA_CASES(__VA_ARGS__)                    \
    default: { namespace isa = portable; __VA_ARGS__; }  \
  }
// clang-format on
