#include "csrc/ops/register.h"
#include "csrc/ops/rows.h"
#include "infermeta/moe_combine_no_weight_infermeta.h"

namespace moe_ext {

Tensors MoeCombineNoWeightKernel(const Tensor& x, const Tensor& index, const Tensor& mask,
                                 float epsilon) {
  const auto out =
      Checked(MoeCombineNoWeightInferMeta(MetaOf(x), MetaOf(index), MetaOf(mask), epsilon));
  Device device{{"x", x}, {"scatter_index", index}, {"combine_weight", mask}};
  const Slots slots = MaskedSlots(index, x.dims()[0], mask, epsilon);
  CheckSlots(device, slots, index, mask);
  return {Gather(device, slots, x, out[0]), device.Empty(out[1])};
}

Tensors MoeCombineNoWeightGradKernel(const Tensor& x_shape, const Tensor& index, const Tensor& dy,
                                     const Tensor& mask, float epsilon) {
  const auto out = Checked(MoeCombineNoWeightGradInferMeta(MetaOf(x_shape), MetaOf(index),
                                                           MetaOf(dy), MetaOf(mask), epsilon));
  Device device{{"x", x_shape}, {"scatter_index", index}, {"y_grad", dy}, {"combine_weight", mask}};
  return {Spread(device, MaskedSlots(index, x_shape.dims()[0], mask, epsilon), dy, out[0])};
}

Tensors MoeCombineNoWeightDoubleGradKernel(const Tensor& x_shape, const Tensor& index,
                                           const Tensor& ddx, const Tensor& mask, float epsilon) {
  const auto out = Checked(MoeCombineNoWeightDoubleGradInferMeta(
      MetaOf(x_shape), MetaOf(index), MetaOf(ddx), MetaOf(mask), epsilon));
  Device device{{"x", x_shape}, {"scatter_index", index}, {"x_grad_grad", ddx}};
  const Slots slots = MaskedSlots(index, x_shape.dims()[0], mask, epsilon);
  return {Gather(device, slots, ddx, out[0]), device.Empty(out[1])};
}

}  // namespace moe_ext

using paddle::Grad;
using paddle::Optional;

// clang-format off
PD_BUILD_OP(moe_ext_combine_no_weight)
    .Inputs({"X", "ScatterIndex", Optional("CombineWeight")})
    .Attrs({"epsilon: float"})
    .Outputs({"Y", "XShape"})
    MOE_FUNCTIONS(MoeCombineNoWeight)
    MOE_SHARDING(moe_ext::kMoeCombineNoWeightSharding);

PD_BUILD_GRAD_OP(moe_ext_combine_no_weight)
    .Inputs({"XShape", "ScatterIndex", Grad("Y"), Optional("CombineWeight")})
    .Attrs({"epsilon: float"})
    .Outputs({Grad("X")})
    MOE_FUNCTIONS(MoeCombineNoWeightGrad)
    MOE_SHARDING(moe_ext::kMoeCombineNoWeightGradSharding);

// Without a gradient for every forward output that backward took, second-order gradients are None.
PD_BUILD_DOUBLE_GRAD_OP(moe_ext_combine_no_weight)
    .Inputs({"XShape", "ScatterIndex", Grad(Grad("X")), Optional("CombineWeight")})
    .Attrs({"epsilon: float"})
    .Outputs({Grad(Grad("Y")), Grad("XShape")})
    MOE_FUNCTIONS(MoeCombineNoWeightDoubleGrad);
// clang-format on
