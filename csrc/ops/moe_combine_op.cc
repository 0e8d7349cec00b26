#include "csrc/ops/register.h"
#include "csrc/ops/rows.h"
#include "infermeta/moe_combine_infermeta.h"
#include "paddle/phi/api/include/api.h"

namespace moe_ext {
namespace {

Tensors Forward(const Tensor& x, const Tensor& weights, const Tensor& index, Inferred inferred) {
  const auto out = Checked(std::move(inferred));
  Device device{{"x", x}, {"combine_weights", weights}, {"scatter_index", index}};
  const Slots slots = WeightedSlots(index, x.dims()[0], weights);
  CheckSlots(device, slots, index, weights);
  Tensors result{Gather(device, slots, x, out[0])};
  if (out.size() > 1) result.push_back(device.Empty(out[1]));
  return result;
}

// `x` may be its shape carrier when dw is not wanted.
Tensors Backward(const Tensor& x, const Tensor& weights, const Tensor& index, const Tensor& dy,
                 const MetaTensor& dx, const MetaTensor& dw) {
  Device device{{"x", x}, {"combine_weights", weights}, {"scatter_index", index}, {"y_grad", dy}};
  return SpreadAndDot(device, WeightedSlots(index, x.dims()[0], weights), dy, x, dx, dw);
}

// dw is 0 wherever the index is outside x, so its own gradient must not reach those slots.
Slots SlotsOfWeightGradient(const Tensor& index, const Tensor& x, const Tensor& ddw) {
  Slots slots = WeightedSlots(index, x.dims()[0], ddw);
  slots.outside_is_dead = true;
  return slots;
}

// CPU Paddle cannot add 16-bit floats.
Tensor Add(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0) return a;
  if (SizeOf(KernelDType(a)) > 2) return paddle::experimental::add(a, b);
  return Add(a.cast(phi::DataType::FLOAT32), b.cast(phi::DataType::FLOAT32)).cast(a.dtype());
}

}  // namespace

Tensors MoeCombineKernel(const Tensor& x, const Tensor& weights, const Tensor& index) {
  return Forward(x, weights, index, MoeCombineInferMeta(MetaOf(x), MetaOf(weights), MetaOf(index)));
}

Tensors MoeCombineGradKernel(const Tensor& x, const Tensor& weights, const Tensor& index,
                             const Tensor& dy) {
  const auto out =
      Checked(MoeCombineGradInferMeta(MetaOf(x), MetaOf(weights), MetaOf(index), MetaOf(dy)));
  return Backward(x, weights, index, dy, out[0], out[1]);
}

Tensors MoeCombineDoubleGradKernel(const Tensor& x, const Tensor& weights, const Tensor& index,
                                   const Tensor& dy, const Tensor& ddx, const Tensor& ddw) {
  const auto out = Checked(MoeCombineDoubleGradInferMeta(MetaOf(x), MetaOf(weights), MetaOf(index),
                                                         MetaOf(dy), MetaOf(ddx), MetaOf(ddw)));
  Device device{
      {"x", x}, {"scatter_index", index}, {"x_grad_grad", ddx}, {"weights_grad_grad", ddw}};
  const Slots slots = WeightedSlots(index, x.dims()[0], weights);
  const Tensor dw =
      IsPresent(ddx) ? SpreadAndDot(device, slots, dy, ddx, {}, out[1])[1] : device.Zeros(out[1]);
  const Tensor ddy = Gather(device, slots, ddx, out[2]);
  if (!IsPresent(ddw)) return {device.Zeros(out[0]), dw, ddy};
  const Slots ddw_slots = SlotsOfWeightGradient(index, x, ddw);
  return {Spread(device, ddw_slots, dy, out[0]), dw,
          Add(ddy, Gather(device, ddw_slots, x, out[2]))};
}

Tensors MoeCombineFixedWeightsKernel(const Tensor& x, const Tensor& weights, const Tensor& index) {
  return Forward(x, weights, index,
                 MoeCombineFixedWeightsInferMeta(MetaOf(x), MetaOf(weights), MetaOf(index)));
}

Tensors MoeCombineFixedWeightsGradKernel(const Tensor& x_shape, const Tensor& weights,
                                         const Tensor& index, const Tensor& dy) {
  const auto out = Checked(MoeCombineFixedWeightsGradInferMeta(MetaOf(x_shape), MetaOf(weights),
                                                               MetaOf(index), MetaOf(dy)));
  return {Backward(x_shape, weights, index, dy, out[0], {})[0]};
}

Tensors MoeCombineFixedWeightsDoubleGradKernel(const Tensor& x_shape, const Tensor& weights,
                                               const Tensor& index, const Tensor& ddx) {
  const auto out = Checked(MoeCombineFixedWeightsDoubleGradInferMeta(
      MetaOf(x_shape), MetaOf(weights), MetaOf(index), MetaOf(ddx)));
  Device device{{"x", x_shape}, {"scatter_index", index}, {"x_grad_grad", ddx}};
  return {Gather(device, WeightedSlots(index, x_shape.dims()[0], weights), ddx, out[0]),
          device.Empty(out[1])};
}

Tensors MoeCombineFixedXGradKernel(const Tensor& x, const Tensor& weights, const Tensor& index,
                                   const Tensor& dy) {
  const auto out =
      Checked(MoeCombineFixedXGradInferMeta(MetaOf(x), MetaOf(weights), MetaOf(index), MetaOf(dy)));
  return {Backward(x, weights, index, dy, {}, out[0])[1]};
}

Tensors MoeCombineFixedXDoubleGradKernel(const Tensor& x, const Tensor& weights,
                                         const Tensor& index, const Tensor& ddw) {
  const auto out = Checked(
      MoeCombineFixedXDoubleGradInferMeta(MetaOf(x), MetaOf(weights), MetaOf(index), MetaOf(ddw)));
  Device device{{"x", x}, {"scatter_index", index}, {"weights_grad_grad", ddw}};
  const Slots slots = SlotsOfWeightGradient(index, x, ddw);
  return {Gather(device, slots, IsPresent(ddw) ? x : Tensor(), out[0]), device.Zeros(out[1])};
}

}  // namespace moe_ext

using paddle::Grad;

// clang-format off
PD_BUILD_OP(moe_ext_combine)
    .Inputs({"X", "CombineWeights", "ScatterIndex"})
    .Outputs({"Y"})
    MOE_FUNCTIONS(MoeCombine)
    MOE_SHARDING(moe_ext::kMoeCombineSharding);

PD_BUILD_GRAD_OP(moe_ext_combine)
    .Inputs({"X", "CombineWeights", "ScatterIndex", Grad("Y")})
    .Outputs({Grad("X"), Grad("CombineWeights")})
    MOE_FUNCTIONS(MoeCombineGrad)
    MOE_SHARDING(moe_ext::kMoeCombineGradSharding);

PD_BUILD_DOUBLE_GRAD_OP(moe_ext_combine)
    .Inputs({"X", "CombineWeights", "ScatterIndex", Grad("Y"), Grad(Grad("X")),
             Grad(Grad("CombineWeights"))})
    .Outputs({paddle::New(Grad("X")), paddle::New(Grad("CombineWeights")), Grad(Grad("Y"))})
    MOE_FUNCTIONS(MoeCombineDoubleGrad);

PD_BUILD_OP(moe_ext_combine_fixed_weights)
    .Inputs({"X", "CombineWeights", "ScatterIndex"})
    .Outputs({"Y", "XShape"})
    MOE_FUNCTIONS(MoeCombineFixedWeights)
    MOE_SHARDING(moe_ext::kMoeCombineFixedWeightsSharding);

PD_BUILD_GRAD_OP(moe_ext_combine_fixed_weights)
    .Inputs({"XShape", "CombineWeights", "ScatterIndex", Grad("Y")})
    .Outputs({Grad("X")})
    MOE_FUNCTIONS(MoeCombineFixedWeightsGrad)
    MOE_SHARDING(moe_ext::kMoeCombineFixedWeightsGradSharding);

PD_BUILD_DOUBLE_GRAD_OP(moe_ext_combine_fixed_weights)
    .Inputs({"XShape", "CombineWeights", "ScatterIndex", Grad(Grad("X"))})
    .Outputs({Grad(Grad("Y")), Grad("XShape")})
    MOE_FUNCTIONS(MoeCombineFixedWeightsDoubleGrad);

PD_BUILD_OP(moe_ext_combine_fixed_x)
    .Inputs({"X", "CombineWeights", "ScatterIndex"})
    .Outputs({"Y"})
    MOE_FUNCTIONS(MoeCombine)
    MOE_SHARDING(moe_ext::kMoeCombineSharding);

PD_BUILD_GRAD_OP(moe_ext_combine_fixed_x)
    .Inputs({"X", "CombineWeights", "ScatterIndex", Grad("Y")})
    .Outputs({Grad("CombineWeights")})
    MOE_FUNCTIONS(MoeCombineFixedXGrad)
    MOE_SHARDING(moe_ext::kMoeCombineFixedXGradSharding);

PD_BUILD_DOUBLE_GRAD_OP(moe_ext_combine_fixed_x)
    .Inputs({"X", "CombineWeights", "ScatterIndex", Grad(Grad("CombineWeights"))})
    .Outputs({Grad(Grad("Y")), paddle::New(Grad("CombineWeights"))})
    MOE_FUNCTIONS(MoeCombineFixedXDoubleGrad);

// The gradient as an op of its own, for hand-written backward passes.
PD_BUILD_OP(moe_ext_combine_backward)
    .Inputs({"X", "CombineWeights", "ScatterIndex", "Dy"})
    .Outputs({"Dx", "Dw"})
    MOE_FUNCTIONS(MoeCombineGrad)
    MOE_SHARDING(moe_ext::kMoeCombineGradSharding);

PD_BUILD_GRAD_OP(moe_ext_combine_backward)
    .Inputs({"X", "CombineWeights", "ScatterIndex", "Dy", Grad("Dx"), Grad("Dw")})
    .Outputs({Grad("X"), Grad("CombineWeights"), Grad("Dy")})
    MOE_FUNCTIONS(MoeCombineDoubleGrad);
// clang-format on
