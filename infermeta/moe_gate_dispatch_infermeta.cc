#include "infermeta/moe_gate_dispatch_infermeta.h"

#include "infermeta/dispatch_checks.h"

namespace moe_ext {

Inferred MoeGateDispatchInferMeta(const MetaTensor& x, const MetaTensor& gate_logits,
                                  const MetaTensor& corr_bias, int64_t k, int64_t capacity,
                                  bool use_pad) {
  Checker check;
  check.DType("gate_logits", gate_logits, {"float32"});
  check.Shaped("gate_logits", gate_logits, "[S, E]", {kUnknown, kUnknown});
  const int64_t experts = gate_logits.dim(1);
  const int64_t tokens = CheckDispatch(check, x, k, capacity, experts);
  check.Shaped("gate_logits", gate_logits, "[S, E]", {tokens, experts});
  if (corr_bias.present()) {
    check.DType("corr_bias", corr_bias, {"float32"});
    check.Shaped("corr_bias", corr_bias, "[E]", {experts});
  }
  const int64_t rows = use_pad ? PaddedRows(check, experts, capacity) : Product(tokens, k);
  const MetaTensor y{{rows, x.dim(1)}, x.dtype}, per_slot{{tokens, k}, "int32"};
  return check.Return({y,
                       {{tokens, k}, "float32"},
                       {{k, tokens}, "int32"},
                       {{experts}, "int64"},
                       per_slot,
                       per_slot,
                       ShapeCarrier(y),
                       ShapeCarrier(gate_logits)});
}

Inferred MoeGateDispatchGradInferMeta(const MetaTensor&, const MetaTensor& grad_row,
                                      const MetaTensor& y_shape, const MetaTensor& table_shape,
                                      const MetaTensor& y_grad, const MetaTensor& weights_grad) {
  return DispatchGradInferMeta(grad_row, y_shape, table_shape, y_grad, weights_grad);
}

Inferred MoeGateDispatchDoubleGradInferMeta(const MetaTensor& expert_id, const MetaTensor& grad_row,
                                            const MetaTensor& y_shape,
                                            const MetaTensor& table_shape,
                                            const MetaTensor& x_grad_grad,
                                            const MetaTensor& table_grad_grad) {
  Inferred inferred =
      DispatchDoubleGradInferMeta(grad_row, y_shape, table_shape, x_grad_grad, table_grad_grad);
  inferred.outputs.push_back(expert_id);
  return inferred;
}

}  // namespace moe_ext
