// A gradient op cannot ask which of its outputs are wanted, so moe_combine is registered three
// times: with both gradients, with fixed weights, and with a fixed x.
#pragma once

#include "infermeta/meta.h"

namespace moe_ext {

// -> y
Inferred MoeCombineInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                             const MetaTensor& scatter_index);
inline constexpr char kMoeCombineSharding[] = "nh,sk,sk->sh";

// -> x_grad, combine_weights_grad
Inferred MoeCombineGradInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                 const MetaTensor& scatter_index, const MetaTensor& y_grad);
inline constexpr char kMoeCombineGradSharding[] = "nh,sk,sk,sh->nh,sk";

// -> x_grad, combine_weights_grad, y_grad_grad
Inferred MoeCombineDoubleGradInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                       const MetaTensor& scatter_index, const MetaTensor& y_grad,
                                       const MetaTensor& x_grad_grad,
                                       const MetaTensor& weights_grad_grad);

// -> y, x_shape
Inferred MoeCombineFixedWeightsInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                         const MetaTensor& scatter_index);
inline constexpr char kMoeCombineFixedWeightsSharding[] = "nh,sk,sk->sh,nh0";

// -> x_grad
Inferred MoeCombineFixedWeightsGradInferMeta(const MetaTensor& x_shape,
                                             const MetaTensor& combine_weights,
                                             const MetaTensor& scatter_index,
                                             const MetaTensor& y_grad);
inline constexpr char kMoeCombineFixedWeightsGradSharding[] = "nh0,sk,sk,sh->nh";

// -> y_grad_grad, x_shape_grad
Inferred MoeCombineFixedWeightsDoubleGradInferMeta(const MetaTensor& x_shape,
                                                   const MetaTensor& combine_weights,
                                                   const MetaTensor& scatter_index,
                                                   const MetaTensor& x_grad_grad);

// -> combine_weights_grad
Inferred MoeCombineFixedXGradInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                       const MetaTensor& scatter_index, const MetaTensor& y_grad);
inline constexpr char kMoeCombineFixedXGradSharding[] = "nh,sk,sk,sh->sk";

// -> y_grad_grad, combine_weights_grad
Inferred MoeCombineFixedXDoubleGradInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                             const MetaTensor& scatter_index,
                                             const MetaTensor& weights_grad_grad);

}  // namespace moe_ext
