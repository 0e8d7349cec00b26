#pragma once

#include "infermeta/combine/combine_infermeta.h"

namespace moe_ext::combine {

inline constexpr Port kMask = OptionalInput("CombineWeight", "combine_weight", "sk");
inline constexpr Attribute<float> kEpsilon{"epsilon"};

inline void MoeCombineNoWeightInferMeta(Meta& op) { op.Set(kY, InferCombine(op, op[kMask])); }

// Paddle gets two ops, one without the addend and one, named with _add, that has it. Backward keeps
// only the shape of x, and the last entry gives it the shapes of the inputs that were not kept.
// clang-format off
inline const Signature kMoeCombineNoWeight{
    "moe_combine_no_weight", MoeCombineNoWeightInferMeta, {&kEpsilon},
    // name; inputs, outputs, trainable, kept
    Variants({"moe_ext_combine_no_weight",
              {kX, kAddend, kIndex, kMask}, {kY, kXShape}, {kX, kAddend}, {kXShape, kIndex, kMask}},
             {{Without(kAddend), Unchanged("_add")}}),
    RecoverWithAddend<MoeCombineNoWeightInferMeta>};
// clang-format on

}  // namespace moe_ext::combine
