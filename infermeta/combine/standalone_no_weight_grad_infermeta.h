// The gradient of moe_combine_no_weight as an operator of its own, for compat.
#pragma once

#include "infermeta/combine/moe_combine_no_weight_infermeta.h"

namespace moe_ext::combine::no_weight_grad {

// [N, any size]: its data is never read.
inline constexpr Port kRowCount = Input("RowCount", "x", "n_");
inline constexpr Port kDy = Input("Dy", "y_grad", "sh");
inline constexpr Port kDx = Output("Dx", "x_grad", "nh");
inline constexpr Port kDxShape = ShapeOf(kDx, "DxShape");

inline void MoeCombineNoWeightGradInferMeta(Meta& op) {
  const MetaTensor &dy = op[kDy], &index = op[kIndex];
  op.Shaped(op[kRowCount], "[N, H]", {kUnknown, kUnknown});
  CheckIndexAndWeight(op, op[kMask]);
  op.Floating(dy);
  op.Shaped(dy, "[..., H]", WithLastDim(index.shape, kUnknown));
  op.Set(kDx, {{op[kRowCount].dim(0), dy.dim(-1)}, dy.dtype});
}

inline void RecoverDy(Meta& op) {
  op.Set(kDy, {WithLastDim(op[kIndex].shape, op[kDx].dim(1)), op[kDx].dtype});
}

// clang-format off
inline const Signature kMoeCombineNoWeightGrad{
    "moe_combine_no_weight_grad", MoeCombineNoWeightGradInferMeta, {&kEpsilon},
    // name; inputs, outputs, trainable, kept
    {{"moe_ext_combine_no_weight_backward",
      {kDy, kRowCount, kIndex, kMask}, {kDx, kDxShape}, {kDy}, {kDxShape, kIndex, kMask}}},
    RecoverDy};
// clang-format on

}  // namespace moe_ext::combine::no_weight_grad
