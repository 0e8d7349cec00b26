#include "infermeta/dispatch_grad_infermeta.h"

namespace moe_ext {
namespace {

MetaTensor X(const MetaTensor& grad_row, const MetaTensor& y_shape) {
  return {{grad_row.dim(0), y_shape.dim(1)}, y_shape.dtype};
}

}  // namespace

Inferred DispatchGradInferMeta(const MetaTensor& grad_row, const MetaTensor& y_shape,
                               const MetaTensor& table_shape, const MetaTensor& y_grad,
                               const MetaTensor& weights_grad) {
  Checker check;
  check.Gradient("y_grad", y_grad, "[rows, H]", Carried(y_shape));
  check.Gradient("combine_weights_grad", weights_grad, "[S, k]",
                 {grad_row.shape, table_shape.dtype});
  return check.Return({X(grad_row, y_shape), Carried(table_shape)});
}

Inferred DispatchDoubleGradInferMeta(const MetaTensor& grad_row, const MetaTensor& y_shape,
                                     const MetaTensor& table_shape, const MetaTensor& x_grad_grad,
                                     const MetaTensor& table_grad_grad) {
  Checker check;
  check.Gradient("x_grad_grad", x_grad_grad, "[S, H]", X(grad_row, y_shape));
  check.Gradient("the weights' grad_grad", table_grad_grad, "[S, E or k]", Carried(table_shape));
  return check.Return(
      {Carried(y_shape), {grad_row.shape, table_shape.dtype}, grad_row, y_shape, table_shape});
}

}  // namespace moe_ext
