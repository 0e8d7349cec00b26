#include "csrc/ops/experts/glu_of.h"
#include "csrc/paddle/operator.h"

namespace moe_ext::glu {
namespace {

GluInput InputOf(const Call& call, const Glu& glu) {
  const Tensor &x = call.In(kX), &weights = call.In(kWeights);
  GluInput in{LeadingSize(x.shape), x.dim(-1) / 2, x.kernel_dtype(), x.data, weights.data};
  if (weights.present()) in.weight_dtype = weights.kernel_dtype();
  in.glu = glu;
  return in;
}

template <Glu (*Choose)(const Meta&)>
void Forward(Call& call) {
  const GluParams params{InputOf(call, Choose(call.meta)), call.Out(kY).data};
  if (params.y == nullptr) return;  // an empty tensor may have any number of rows
  call.device.Run([&](const auto& context) { GatedActivation(context, params); });
}

template <Glu (*Choose)(const Meta&)>
void Backward(Call& call) {
  const Tensor& dy = call.In(Grad(kY));
  if (dy.data == nullptr) return;
  const GluGradParams params{InputOf(call, Choose(call.meta)), dy.data, call.Out(Grad(kX)).data,
                             call.Out(Grad(kWeights)).data};
  call.device.Run([&](const auto& context) { GatedActivationGrad(context, params); });
}

Glu Swiglu(const Meta&) { return {}; }

const Operator kGluOperator{kMoeGlu, Forward<GluOf>, Backward<GluOf>};
const Operator kSwigluOperator{kMoeSwiglu, Forward<Swiglu>, Backward<Swiglu>};

}  // namespace
}  // namespace moe_ext::glu
