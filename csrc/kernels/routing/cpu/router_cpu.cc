#include <initializer_list>

#include "csrc/kernels/common/cpu/multiply_add.h"
#include "csrc/kernels/common/cpu/thread_pool.h"
#include "csrc/kernels/routing/cpu/ranking.h"
#include "csrc/kernels/routing/router_rules.h"

namespace moe_ext::cpu {
namespace {

// The Team of router_rules.h.
struct OneThread {
  static constexpr int kSize = 1;
  static int First() { return 0; }
  template <class S>
  static S Max(S value) {
    return value;
  }
  template <class S>
  static S Sum(S value) {
    return value;
  }
};

struct RouterLoops {
  void (*forward)(const RouterParams&, int64_t begin, int64_t end);
  void (*backward)(const RouterGradParams&, int64_t begin, int64_t end);
};

}  // namespace
}  // namespace moe_ext::cpu

#define MOE_LOOPS "csrc/kernels/routing/cpu/router_loops.inc.h"
#include "csrc/kernels/common/cpu/each_isa.inc.h"

namespace moe_ext {
namespace cpu {
namespace {

RouterLoops CurrentRouterLoops(const RouterInput& in) {
  MOE_WITH_CURRENT_ISA(return VisitFloat(in.logits.dtype, isa::RouterLoopsOf{}));
}

template <class Params>
void ForEachToken(const Params& p, void (*loop)(const Params&, int64_t begin, int64_t end)) {
  const DefaultFloatMode float_mode;
  ParallelFor(p.in.tokens, p.in.experts * kBytesPerScore,
              [&](int64_t begin, int64_t end) { loop(p, begin, end); });
}

}  // namespace
}  // namespace cpu

void Router(const CpuContext&, const RouterParams& p) {
  cpu::ForEachToken(p, cpu::CurrentRouterLoops(p.in).forward);
}

void RouterGrad(const CpuContext&, const RouterGradParams& p) {
  cpu::ForEachToken(p, cpu::CurrentRouterLoops(p.in).backward);
}

}  // namespace moe_ext
