// What the combine operators share.
#pragma once

#include "infermeta/common/meta.h"

namespace moe_ext::combine {

inline constexpr Port kX = Input("X", "x", "nh");
inline constexpr Port kIndex = Input("ScatterIndex", "scatter_index", "sk");
inline constexpr Port kAddend = Input("Addend", "addend", "sh");
inline constexpr Port kY = Output("Y", "y", "sh");
inline constexpr Port kXShape = ShapeOf(kX, "XShape");

// `weight` may be absent.
inline void CheckIndexAndWeight(Meta& op, const MetaTensor& weight) {
  const MetaTensor& index = op[kIndex];
  op.Integer(index);
  op.HasLastDim(index, "[..., k]");
  if (weight.present()) {
    op.Floating(weight);
    op.Shaped(index, "[..., k]", weight.shape);
  }
}

// Returns y. `weight` may be absent.
inline MetaTensor InferCombine(Meta& op, const MetaTensor& weight) {
  const MetaTensor &x = op[kX], &index = op[kIndex], &addend = op[kAddend];
  op.Floating(x);
  op.Shaped(x, "[N, H]", {kUnknown, kUnknown});
  CheckIndexAndWeight(op, weight);
  MetaTensor y{WithLastDim(index.shape, x.dim(1)), x.dtype};
  if (addend.present()) {
    op.HasDType(addend, {y.dtype});
    op.Shaped(addend, "[..., H]", y.shape);
  }
  return y;
}

template <void (*kInferMeta)(Meta&)>
void RecoverWithAddend(Meta& op) {
  kInferMeta(op);
  op.Set(kAddend, op[kY]);
}

}  // namespace moe_ext::combine
