#pragma once

#include "infermeta/meta.h"

namespace moe_ext {

// -> y, x_shape
Inferred MoeCombineNoWeightInferMeta(const MetaTensor& x, const MetaTensor& scatter_index,
                                     const MetaTensor& combine_weight, float epsilon);
inline constexpr char kMoeCombineNoWeightSharding[] = "nh,sk,sk->sh,nh0";

// -> x_grad
Inferred MoeCombineNoWeightGradInferMeta(const MetaTensor& x_shape, const MetaTensor& scatter_index,
                                         const MetaTensor& y_grad, const MetaTensor& combine_weight,
                                         float epsilon);
inline constexpr char kMoeCombineNoWeightGradSharding[] = "nh0,sk,sh,sk->nh";

// -> y_grad_grad, x_shape_grad
Inferred MoeCombineNoWeightDoubleGradInferMeta(const MetaTensor& x_shape,
                                               const MetaTensor& scatter_index,
                                               const MetaTensor& x_grad_grad,
                                               const MetaTensor& combine_weight, float epsilon);

}  // namespace moe_ext
