#pragma once

#include <algorithm>

#include "infermeta/permute/permute_infermeta.h"

namespace moe_ext::permute::to_rows {

inline constexpr Port kX = Input("X", "hidden_states");
inline constexpr Port kProbs = Input("Probs", "expert_prob_topk");
inline constexpr Port kScale = OptionalInput("Scale", "scale");
inline constexpr Port kRows = Output("Rows", "hidden_states_unzipped").From(kX);
inline constexpr Port kFloat8Rows = ConstantOutput("Rows", "hidden_states_unzipped");
inline constexpr Port kRowMap = ConstantOutput("RowMap", "zipped_expertwise_rowmap");
inline constexpr Port kRowProbs = Output("RowProbs", "token_prob_unzipped").From(kProbs);
inline constexpr Port kConstantProbs = ConstantOutput("RowProbs", "token_prob_unzipped");
inline constexpr Port kRowScales = ConstantOutput("RowScales", "scale_unzipped");
inline constexpr Port kRowExperts = ConstantOutput("RowExperts", "expert_indices");
inline constexpr Port kXShape = ShapeOf(kX, "XShape");
inline constexpr Port kProbsShape = ShapeOf(kProbs, "ProbsShape");
using dispatch::kGradRow;

inline constexpr Attribute<std::vector<int64_t>> kCounts{"tokens_per_expert"};
inline constexpr Attribute<int64_t> kAlignment{"padding_alignment"},
    kBufferSize{"override_buffer_size"};
inline constexpr Attribute<bool> kDoGather{"do_gather"}, kPackedScale{"using_ue8m0_scale"};

// The rows that experts with these counts own. Values that InferMeta rejects are clamped.
inline int64_t AlignedRows(const int64_t* counts, size_t experts, int64_t alignment) {
  alignment = std::clamp<int64_t>(alignment, 1, INT32_MAX);
  int64_t rows = 0;
  for (size_t expert = 0; expert < experts; ++expert) {
    const int64_t count = std::clamp<int64_t>(counts[expert], 0, INT32_MAX);
    rows += (count + alignment - 1) / alignment * alignment;
  }
  return rows;
}

inline int64_t RowCount(const Meta& op) {
  if (op[kBufferSize] >= 0) return op[kBufferSize];
  // Paddle 2 hides list attributes while it builds a graph.
  if (op[kCounts].empty() && op[kExperts] > 0) return kUnknown;
  return AlignedRows(op[kCounts].data(), op[kCounts].size(), op[kAlignment]);
}

// The outputs that may have a gradient.
inline void InferRows(Meta& op) {
  const int64_t rows = RowCount(op);
  const MetaTensor gathered{{op[kDoGather] ? rows : 0, op[kX].dim(1)}, op[kX].dtype};
  op.Set(kRows, gathered);
  op.Set(kFloat8Rows, gathered);
  op.Set(kRowProbs, {{rows}, op[kProbs].dtype});
  op.Set(kConstantProbs, {{rows}, op[kProbs].dtype});
}

inline void CheckTokensPerExpert(Meta& op, int64_t tokens) {
  const std::vector<int64_t>& counts = op[kCounts];
  if (static_cast<int64_t>(counts.size()) != op[kExperts]) {
    op.Fail("tokens_per_expert must have num_experts = " + std::to_string(op[kExperts]) +
            " entries, but has " + std::to_string(counts.size()));
  }
  for (int64_t count : counts) {
    op.InRange("each of tokens_per_expert", count, 0, tokens, "the number of tokens");
  }
}

inline void MoePermuteInferMeta(Meta& op) {
  const MetaTensor &x = op[kX], &scale = op[kScale];
  op.HasDType(x, {"float16", "bfloat16", "float32", "float64", "float8_e4m3fn"});
  op.Shaped(x, "[S, H]", {kUnknown, kUnknown});
  const int64_t tokens = x.dim(0);
  CheckRouteMap(op, tokens);
  op.Floating(op[kProbs]);
  op.Shaped(op[kProbs], "[S, k]", op[kExpertId].shape);
  if (scale.present()) {
    op.HasDType(scale, {op[kPackedScale] ? "int32" : "float32"});
    op.Shaped(scale, "[S, W]", {tokens, kUnknown});
  }
  op.InRange("padding_alignment", op[kAlignment], 1);
  op.FitsInt32("padding_alignment", op[kAlignment]);
  if (op[kBufferSize] < 0) CheckTokensPerExpert(op, tokens);

  InferRows(op);
  const int64_t rows = RowCount(op);
  op.FitsInt32("the number of rows", rows);
  op.Set(kRowMap, {{tokens, op[kExperts]}, "int32"});
  op.Set(kRowScales, scale.present() && op[kDoGather]
                         ? MetaTensor{{rows, scale.dim(1)}, scale.dtype}
                         : MetaTensor{{0}, "float32"});
  op.Set(kRowExperts, {{rows}, "int32"});
  op.Set(kGradRow, {op[kExpertId].shape, "int32"});
}

// clang-format off
inline const std::vector<const AnyAttribute*> kAttributes{
    &kExperts, &kCounts, &kAlignment, &kDoGather, &kPackedScale, &kBufferSize};

inline const Signature kMoePermute{
    "moe_permute", MoePermuteInferMeta, kAttributes,
    // name; inputs, outputs, trainable, kept
    {{"moe_ext_permute",
      {kX, kProbs, kExpertId, kScale},
      {kRows, kRowMap, kRowProbs, kRowScales, kRowExperts, kGradRow, kXShape, kProbsShape},
      {kX, kProbs},
      {kGradRow, kXShape, kProbsShape}}},
    InferRows};

// Without any gradient: Paddle cannot build the backward graph of an op that has an FP8 output.
inline const Signature kMoePermuteFloat8{
    "moe_permute_fp8", MoePermuteInferMeta, kAttributes,
    {{"moe_ext_permute_bytes",
      {kX, kProbs, kExpertId, kScale},
      {kFloat8Rows, kRowMap, kConstantProbs, kRowScales, kRowExperts}, {}, {}}}};
// clang-format on

}  // namespace moe_ext::permute::to_rows
