// The gradients that both dispatch operators share. Each of them ends its outputs with what
// backward needs in place of x:
//   grad_row [S, k] int32   the row of y through which a slot gets its gradient, or -1
//   y_shape                 carries y
//   table_shape             carries the weight input: gate_logits, or combine_weights
#pragma once

#include "infermeta/meta.h"

namespace moe_ext {

// -> x_grad, table_grad
Inferred DispatchGradInferMeta(const MetaTensor& grad_row, const MetaTensor& y_shape,
                               const MetaTensor& table_shape, const MetaTensor& y_grad,
                               const MetaTensor& weights_grad);

// -> y_grad_grad, weights_grad_grad, and a gradient for each of the first three inputs
Inferred DispatchDoubleGradInferMeta(const MetaTensor& grad_row, const MetaTensor& y_shape,
                                     const MetaTensor& table_shape, const MetaTensor& x_grad_grad,
                                     const MetaTensor& table_grad_grad);

}  // namespace moe_ext
