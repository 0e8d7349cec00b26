#pragma once

#include "infermeta/combine/combine_infermeta.h"

namespace moe_ext::combine {

inline constexpr Port kWeights = Input("CombineWeights", "combine_weights", "sk");

inline void MoeCombineInferMeta(Meta& op) { op.Set(kY, InferCombine(op, op[kWeights])); }

// clang-format off
inline const Signature kMoeCombine{
    "moe_combine", MoeCombineInferMeta, {},
    // name; inputs, outputs, trainable, kept
    Variants({"moe_ext_combine",
              {kX, kWeights, kAddend, kIndex}, {kY}, {kX, kWeights, kAddend}, {kX, kWeights, kIndex}},
             {{Without(kAddend), Unchanged("_add")},
              {Unchanged(), Frozen(kWeights, "_fixed_weights", &kXShape), Frozen(kX, "_fixed_x")}}),
    RecoverWithAddend<MoeCombineInferMeta>};
// clang-format on

}  // namespace moe_ext::combine
