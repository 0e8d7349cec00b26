#include "csrc/kernels/common/cpu/thread_pool.h"
#include "csrc/kernels/routing/cpu/ranking.h"

#define MOE_LOOPS "csrc/kernels/routing/cpu/top_k_loops.inc.h"
#include "csrc/kernels/common/cpu/each_isa.inc.h"

namespace moe_ext {

void TopK(const CpuContext&, const TopKParams& p) {
  using namespace cpu;
  if (p.k == 0) return;
  const DefaultFloatMode float_mode;
  ParallelFor(p.tokens, p.experts * kBytesPerScore, [&](int64_t begin, int64_t end) {
    MOE_WITH_CURRENT_ISA(isa::ChooseExperts(p, begin, end));
  });
}

}  // namespace moe_ext
