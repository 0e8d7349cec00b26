// What the dispatch operators share.
#pragma once

#include "infermeta/common/meta.h"

namespace moe_ext::dispatch {

inline constexpr Port kX = Input("X", "x");
inline constexpr Port kY = Output("Y", "y").From(kX);
inline constexpr Port kScatterIndex = ConstantOutput("ScatterIndex", "scatter_index");
inline constexpr Port kExpertOffset = ConstantOutput("ExpertOffset", "expert_offset");
// [S, k] int32: each slot's row of y; negative for none.
inline constexpr Port kGradRow = PrivateOutput("GradRow");
inline constexpr Port kYShape = ShapeOf(kY, "YShape");

inline constexpr Attribute<int64_t> kK{"k"}, kCapacity{"capacity"}, kExperts{"num_experts"};
inline constexpr Attribute<bool> kUsePad{"use_pad"};

// Rows, slots and experts are all named by int32 outputs.
inline void CheckCounts(Meta& op, int64_t tokens, int64_t k, int64_t experts) {
  op.FitsInt32("the number of experts", experts);
  op.FitsInt32("the number of tokens", tokens);
  op.FitsInt32("the number of slots, S * k,", Product(tokens, k));
}

// For tokens whose experts have been chosen. `weights` may be absent.
inline void CheckChosenExperts(Meta& op, const MetaTensor& x, const MetaTensor& id,
                               const MetaTensor& weights, int64_t experts) {
  op.Floating(x);
  op.HasLastDim(x, "[..., H]");
  op.Integer(id);
  op.HasLastDim(id, "[..., k]");
  op.Shaped(id, "[..., k]", WithLastDim(x.shape, kUnknown));
  if (weights.present()) {
    op.Floating(weights);
    op.Shaped(weights, "[..., k]", id.shape);
  }
  op.InRange("num_experts", experts, 0);
  CheckCounts(op, LeadingSize(id.shape), id.dim(-1), experts);
}

// For a dispatch with a capacity. Returns the number of tokens.
inline int64_t CheckDispatch(Meta& op, int64_t experts) {
  const MetaTensor& x = op[kX];
  op.Floating(x);
  op.Shaped(x, "[S, H]", {kUnknown, kUnknown});
  op.InRange("k", op[kK], 0, experts, "the number of experts");
  op.InRange("capacity", op[kCapacity], 0);
  CheckCounts(op, x.dim(0), op[kK], experts);
  return x.dim(0);
}

inline int64_t PaddedRows(Meta& op, int64_t experts) {
  const int64_t rows = Product(experts, op[kCapacity]);
  op.FitsInt32("the number of rows, experts * capacity,", rows);
  return rows;
}

template <const Port& kScores, const Port& kKeptWeights>
void RecoverDispatch(Meta& op) {
  op.Set(kX, {{op[kGradRow].dim(0), op[kY].dim(-1)}, op[kY].dtype});
  op.Set(kKeptWeights, {op[kGradRow].shape, op[kScores].dtype});
}

}  // namespace moe_ext::dispatch
