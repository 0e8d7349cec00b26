#pragma once

#include "infermeta/dispatch_grad_infermeta.h"

namespace moe_ext {

// -> y, combine_weights, scatter_index, expert_offset, expert_id, grad_row, y_shape, table_shape
Inferred MoeGateDispatchInferMeta(const MetaTensor& x, const MetaTensor& gate_logits,
                                  const MetaTensor& corr_bias, int64_t k, int64_t capacity,
                                  bool use_pad);

// As DispatchGradInferMeta; expert_id names each slot's column of gate_logits.
Inferred MoeGateDispatchGradInferMeta(const MetaTensor& expert_id, const MetaTensor& grad_row,
                                      const MetaTensor& y_shape, const MetaTensor& table_shape,
                                      const MetaTensor& y_grad, const MetaTensor& weights_grad);

// As DispatchDoubleGradInferMeta, then a gradient for expert_id.
Inferred MoeGateDispatchDoubleGradInferMeta(const MetaTensor& expert_id, const MetaTensor& grad_row,
                                            const MetaTensor& y_shape,
                                            const MetaTensor& table_shape,
                                            const MetaTensor& x_grad_grad,
                                            const MetaTensor& table_grad_grad);

}  // namespace moe_ext
