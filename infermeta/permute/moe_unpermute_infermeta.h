#pragma once

#include "infermeta/permute/permute_infermeta.h"

namespace moe_ext::permute::to_tokens {

inline constexpr Port kX = Input("X", "hidden_states_unzipped");
inline constexpr Port kRowProbs = Input("RowProbs", "token_prob_unzipped");
inline constexpr Port kRowMap = Input("RowMap", "zipped_expertwise_rowmap");
inline constexpr Port kY = Output("Y", "hidden_states").From(kX);
inline constexpr Port kWeightedY = Output("Y", "hidden_states");
inline constexpr Port kProbs = Output("Probs", "expert_prob_topk").From(kRowProbs);
// Both [S, k] int32: a token's rows in the order of the map, and the row of each slot.
inline constexpr Port kListedRow = PrivateOutput("ListedRow"), kSlotRow = PrivateOutput("SlotRow");
inline constexpr Port kXShape = ShapeOf(kX, "XShape");
inline constexpr Port kRowProbsShape = ShapeOf(kRowProbs, "RowProbsShape");

// kUnknown in a graph with a dynamic number of tokens.
inline constexpr Attribute<int64_t> kTokens{"total_zipped_tokens"};

// The outputs that have a gradient.
inline void InferTokens(Meta& op) {
  const MetaTensor y{{op[kSlotRow].dim(0), op[kX].dim(1)}, op[kX].dtype};
  op.Set(kY, y);
  op.Set(kWeightedY, y);
  op.Set(kProbs, {op[kSlotRow].shape, op[kRowProbs].dtype});
}

inline void MoeUnpermuteInferMeta(Meta& op) {
  const MetaTensor &x = op[kX], &probs = op[kRowProbs], &map = op[kRowMap];
  op.Floating(x);
  op.Shaped(x, "[N, H]", {kUnknown, kUnknown});
  op.Floating(probs);
  op.Shaped(probs, "[N] or [N, 1]", probs.rank() == 2 ? Shape{x.dim(0), 1} : Shape{x.dim(0)});
  op.InRange("total_zipped_tokens", op[kTokens], kUnknown);
  CheckRouteMap(op, map.dim(0));
  op.HasDType(map, {"int32"});
  op.Shaped(map, "[total_zipped_tokens, num_experts]", {op[kTokens], op[kExperts]});
  op.Set(kListedRow, {op[kExpertId].shape, "int32"});
  op.Set(kSlotRow, op[kListedRow]);
  InferTokens(op);
}

// clang-format off
inline const Signature kMoeUnpermute{
    "moe_unpermute", MoeUnpermuteInferMeta, {&kTokens, &kExperts},
    // name; inputs, outputs, trainable, kept
    {{"moe_ext_unpermute",
      {kX, kRowProbs, kRowMap, kExpertId},
      {kY, kProbs, kListedRow, kSlotRow, kXShape, kRowProbsShape},
      {kX, kRowProbs},
      {kListedRow, kSlotRow, kXShape, kRowProbsShape}}},
    InferTokens};

inline const Signature kMoeUnpermuteWeighted{
    "moe_unpermute_weighted", MoeUnpermuteInferMeta, {&kTokens, &kExperts},
    Variants({"moe_ext_unpermute",
              {kX, kRowProbs, kRowMap, kExpertId},
              {kWeightedY, kProbs, kListedRow, kSlotRow},
              {kX, kRowProbs},
              {kListedRow, kSlotRow, kX, kRowProbs}},
             {{Unchanged("_weighted"), Frozen(kRowProbs, "_fixed_weights", &kXShape)}}),
    InferTokens};
// clang-format on

}  // namespace moe_ext::permute::to_tokens
