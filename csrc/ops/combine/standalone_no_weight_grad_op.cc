// The operator that compat puts in place of Paddle's moe_combine_no_weight_grad. The backward that
// autograd runs is in moe_combine_no_weight_op.cc.
#include "csrc/ops/common/rows.h"
#include "csrc/paddle/operator.h"
#include "infermeta/combine/standalone_no_weight_grad_infermeta.h"

namespace moe_ext::combine::no_weight_grad {
namespace {

// Reporting an index outside x is left to forward.
Slots SlotsOf(const Call& call) {
  Slots slots =
      MaskedSlots(call.In(kIndex), call.meta[kDx].dim(0), call.In(kMask), call.meta[kEpsilon]);
  slots.outside_is_dead = true;
  return slots;
}

// The operator is linear, so its second gradient (kOrder 2) is itself.
template <int kOrder>
void SpreadDy(Call& call) {
  const Tensor& dy = call.In({kDy, kOrder});
  call.SetOut({kDx, kOrder}, Spread(call.device, SlotsOf(call), dy, call.meta[kDx]));
}

void Backward(Call& call) {
  call.SetOut(Grad(kDy), Gather(call.device, SlotsOf(call), call.In(Grad(kDx)), call.meta[kDy]));
}

const Operator kOperator{kMoeCombineNoWeightGrad, SpreadDy<0>, Backward, SpreadDy<2>};

}  // namespace
}  // namespace moe_ext::combine::no_weight_grad
