// The gradient of moe_combine as an operator of its own, for hand-written backward passes.
#pragma once

#include "infermeta/combine/moe_combine_infermeta.h"

namespace moe_ext::combine {

inline constexpr Port kDy = Input("Dy", "y_grad", "sh");
inline constexpr Port kDx = Output("Dx", "x_grad", "nh").From(kWeights, &kDy);
inline constexpr Port kDw = Output("Dw", "combine_weights_grad", "sk").From(kX, &kDy);

inline void MoeCombineGradInferMeta(Meta& op) {
  const MetaTensor y = InferCombine(op, op[kWeights]);
  op.HasDType(op[kDy], {y.dtype});
  op.Shaped(op[kDy], "[..., H]", y.shape);
  op.Set(kDx, op[kX]);
  op.Set(kDw, op[kWeights]);
}

// clang-format off
inline const Signature kMoeCombineGrad{
    "moe_combine_grad", MoeCombineGradInferMeta, {},
    // name; inputs, outputs, trainable, kept
    {{"moe_ext_combine_backward",
      {kX, kWeights, kIndex, kDy}, {kDx, kDw}, {kX, kWeights, kDy}, {kX, kWeights, kIndex, kDy}}}};
// clang-format on

}  // namespace moe_ext::combine
