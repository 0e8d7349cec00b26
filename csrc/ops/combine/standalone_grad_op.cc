// The public operator moe_combine_grad. The backward that autograd runs is in moe_combine_op.cc.
#include "csrc/ops/combine/weighted_sum.h"
#include "infermeta/combine/standalone_grad_infermeta.h"

namespace moe_ext::combine {
namespace {

void Forward(Call& call) {
  SpreadAndDot(call.device, WeightedSum(call).SlotsWith(call.In(kWeights)), call.In(kDy),
               call.In(kX), call.Out(kDx), call.Out(kDw));
}

// Differentiates T(a, w, dy) + T(x, b, dy).
void Backward(Call& call) {
  const WeightedSum t(call);
  const Tensor &x = call.In(kX), &w = call.In(kWeights), &dy = call.In(kDy);
  const Tensor &a = call.In(Grad(kDx)), &b = call.In(Grad(kDw));
  call.SetOut(Grad(kX), t.ByX(b, dy));
  call.SetOut(Grad(kWeights), t.ByWeights(a, dy));
  call.SetOut(Grad(kDy), t.ByDy(a, w, t.ByDy(x, b)));
}

// Differentiates T(p, b, dy) + T(a, q, dy) + T(a, w, r) + T(x, b, r).
void SecondOrder(Call& call) {
  const WeightedSum t(call);
  const Tensor &x = call.In(kX), &w = call.In(kWeights), &dy = call.In(kDy);
  const Tensor &a = call.In(Grad(kDx)), &b = call.In(Grad(kDw));
  const Tensor &p = call.In(Grad(Grad(kX))), &q = call.In(Grad(Grad(kWeights))),
               &r = call.In(Grad(Grad(kDy)));
  call.SetOut(Grad(kX), t.ByX(b, r));
  call.SetOut(Grad(kWeights), t.ByWeights(a, r));
  call.SetOut(Grad(kDy), t.ByDy(p, b, t.ByDy(a, q)));
  call.SetOut(Grad(Grad(kDx)), Add(call.device, t.ByX(q, dy), t.ByX(w, r)));
  call.SetOut(Grad(Grad(kDw)), Add(call.device, t.ByWeights(p, dy), t.ByWeights(x, r)));
}

const Operator kOperator{kMoeCombineGrad, Forward, Backward, SecondOrder};

}  // namespace
}  // namespace moe_ext::combine
