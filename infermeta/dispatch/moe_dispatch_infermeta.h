#pragma once

#include "infermeta/dispatch/dispatch_infermeta.h"

namespace moe_ext::dispatch::plain {

inline constexpr Port kExpertId = Input("ExpertId", "expert_id");
inline constexpr Port kWeights = Input("Weights", "weights");
inline constexpr Port kRows = Output("Rows", "rows").From(kX);
inline constexpr Port kIndex = ConstantOutput("Index", "index");
inline constexpr Port kCounts = ConstantOutput("Counts", "counts");
inline constexpr Port kRowWeights = Output("RowWeights", "row_weights").From(kWeights);
inline constexpr Port kXShape = ShapeOf(kX, "XShape");
inline constexpr Port kWeightsShape = ShapeOf(kWeights, "WeightsShape");

// The outputs that have a gradient.
inline void InferRows(Meta& op) {
  const int64_t slots = Product(LeadingSize(op[kIndex].shape), op[kIndex].dim(-1));
  op.Set(kRows, {{slots, op[kX].dim(-1)}, op[kX].dtype});
  op.Set(kRowWeights, {{slots}, op[kWeights].dtype});
}

inline void MoeDispatchInferMeta(Meta& op) {
  const MetaTensor& id = op[kExpertId];
  CheckChosenExperts(op, op[kX], id, op[kWeights], op[kExperts]);
  op.Set(kIndex, {id.shape, "int32"});
  op.Set(kCounts, {{op[kExperts]}, "int64"});
  InferRows(op);
}

// clang-format off
inline const Signature kMoeDispatch{
    "moe_dispatch", MoeDispatchInferMeta, {&kExperts},
    // name; inputs, outputs, trainable, kept
    Variants({"moe_ext_dispatch",
              {kX, kWeights, kExpertId},
              {kRows, kIndex, kCounts, kRowWeights, kXShape, kWeightsShape},
              {kX, kWeights},
              {kIndex, kXShape, kWeightsShape}},
             {{Without(kWeights), Unchanged("_weights")}}),
    InferRows};
// clang-format on

}  // namespace moe_ext::dispatch::plain
