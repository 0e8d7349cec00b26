#include "infermeta/moe_combine_no_weight_infermeta.h"

#include "infermeta/combine_checks.h"

namespace moe_ext {
namespace {

MetaTensor CheckInputs(Checker& check, const MetaTensor& x, const MetaTensor& scatter_index,
                       const MetaTensor& mask) {
  return CheckCombine(check, x, scatter_index, mask.present() ? "combine_weight" : nullptr, mask);
}

}  // namespace

Inferred MoeCombineNoWeightInferMeta(const MetaTensor& x, const MetaTensor& scatter_index,
                                     const MetaTensor& combine_weight, float) {
  Checker check;
  return check.Return({CheckInputs(check, x, scatter_index, combine_weight), ShapeCarrier(x)});
}

Inferred MoeCombineNoWeightGradInferMeta(const MetaTensor& x_shape, const MetaTensor& scatter_index,
                                         const MetaTensor& y_grad, const MetaTensor& combine_weight,
                                         float) {
  Checker check;
  const MetaTensor x = Carried(x_shape);
  check.Gradient("y_grad", y_grad, "[S, H]", CheckInputs(check, x, scatter_index, combine_weight));
  return check.Return({x});
}

Inferred MoeCombineNoWeightDoubleGradInferMeta(const MetaTensor& x_shape,
                                               const MetaTensor& scatter_index,
                                               const MetaTensor& x_grad_grad,
                                               const MetaTensor& combine_weight, float) {
  Checker check;
  const MetaTensor x = Carried(x_shape);
  check.Gradient("x_grad_grad", x_grad_grad, "[N, H]", x);
  return check.Return({CheckInputs(check, x, scatter_index, combine_weight), x_shape});
}

}  // namespace moe_ext
