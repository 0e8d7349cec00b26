#include <cmath>
#include <initializer_list>

#include "csrc/kernels/activation/glu_kernel.h"
#include "csrc/kernels/common/cpu/multiply_add.h"
#include "csrc/kernels/common/cpu/thread_pool.h"

namespace moe_ext::cpu {
namespace {

struct GluLoops {
  void (*forward)(const GluParams&, int64_t row);
  void (*backward)(const GluGradParams&, int64_t row);
};

}  // namespace
}  // namespace moe_ext::cpu

#define MOE_LOOPS "csrc/kernels/activation/cpu/glu_loops.inc.h"
#include "csrc/kernels/common/cpu/each_isa.inc.h"

namespace moe_ext {
namespace cpu {
namespace {

GluLoops CurrentGluLoops(DType dtype) {
  MOE_WITH_CURRENT_ISA(return VisitFloat(dtype, isa::GluLoopsOf{}));
}

template <class Params>
void ForEachRow(const Params& params, void (*loop)(const Params&, int64_t row)) {
  const DefaultFloatMode float_mode;
  const int64_t row_bytes = 3 * params.in.width * SizeOf(params.in.dtype);
  ParallelFor(params.in.rows, row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) loop(params, row);
  });
}

}  // namespace
}  // namespace cpu

void GatedActivation(const CpuContext&, const GluParams& params) {
  cpu::ForEachRow(params, cpu::CurrentGluLoops(params.in.dtype).forward);
}

void GatedActivationGrad(const CpuContext&, const GluGradParams& params) {
  cpu::ForEachRow(params, cpu::CurrentGluLoops(params.in.dtype).backward);
}

}  // namespace moe_ext
