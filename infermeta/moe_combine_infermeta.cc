#include "infermeta/moe_combine_infermeta.h"

#include "infermeta/combine_checks.h"

namespace moe_ext {
namespace {

// Checks whichever of the three gradients are present; the outputs are x, the weights and y.
Inferred CheckAll(const MetaTensor& x, const MetaTensor& weights, const MetaTensor& scatter_index,
                  const MetaTensor& y_grad = {}, const MetaTensor& x_grad_grad = {},
                  const MetaTensor& weights_grad_grad = {}) {
  Checker check;
  const MetaTensor y = CheckCombine(check, x, scatter_index, "combine_weights", weights);
  check.Gradient("y_grad", y_grad, "[S, H]", y);
  check.Gradient("x_grad_grad", x_grad_grad, "[N, H]", x);
  check.Gradient("combine_weights_grad_grad", weights_grad_grad, "[S, k]", weights);
  return check.Return({x, weights, y});
}

const MetaTensor& Y(const Inferred& all) { return all.outputs[2]; }

}  // namespace

Inferred MoeCombineInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                             const MetaTensor& scatter_index) {
  const Inferred all = CheckAll(x, combine_weights, scatter_index);
  return {{Y(all)}, all.error};
}

Inferred MoeCombineGradInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                 const MetaTensor& scatter_index, const MetaTensor& y_grad) {
  return {{x, combine_weights}, CheckAll(x, combine_weights, scatter_index, y_grad).error};
}

Inferred MoeCombineDoubleGradInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                       const MetaTensor& scatter_index, const MetaTensor& y_grad,
                                       const MetaTensor& x_grad_grad,
                                       const MetaTensor& weights_grad_grad) {
  return CheckAll(x, combine_weights, scatter_index, y_grad, x_grad_grad, weights_grad_grad);
}

Inferred MoeCombineFixedWeightsInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                         const MetaTensor& scatter_index) {
  const Inferred all = CheckAll(x, combine_weights, scatter_index);
  return {{Y(all), ShapeCarrier(x)}, all.error};
}

Inferred MoeCombineFixedWeightsGradInferMeta(const MetaTensor& x_shape,
                                             const MetaTensor& combine_weights,
                                             const MetaTensor& scatter_index,
                                             const MetaTensor& y_grad) {
  const MetaTensor x = Carried(x_shape);
  return {{x}, CheckAll(x, combine_weights, scatter_index, y_grad).error};
}

Inferred MoeCombineFixedWeightsDoubleGradInferMeta(const MetaTensor& x_shape,
                                                   const MetaTensor& combine_weights,
                                                   const MetaTensor& scatter_index,
                                                   const MetaTensor& x_grad_grad) {
  const Inferred all = CheckAll(Carried(x_shape), combine_weights, scatter_index, {}, x_grad_grad);
  return {{Y(all), x_shape}, all.error};
}

Inferred MoeCombineFixedXGradInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                       const MetaTensor& scatter_index, const MetaTensor& y_grad) {
  return {{combine_weights}, CheckAll(x, combine_weights, scatter_index, y_grad).error};
}

Inferred MoeCombineFixedXDoubleGradInferMeta(const MetaTensor& x, const MetaTensor& combine_weights,
                                             const MetaTensor& scatter_index,
                                             const MetaTensor& weights_grad_grad) {
  const Inferred all = CheckAll(x, combine_weights, scatter_index, {}, {}, weights_grad_grad);
  return {{Y(all), combine_weights}, all.error};
}

}  // namespace moe_ext
