#include "csrc/ops/dispatch.h"

#include "infermeta/dispatch_grad_infermeta.h"

namespace moe_ext {
namespace {

enum class Direction { kToTable, kToSlots };

Tensor MoveWeightGradient(Device& device, Direction direction, const Tensor& column,
                          const Tensor& grad_row, const Tensor& table_shape, const Tensor& in,
                          const MetaTensor& meta) {
  if (!IsPresent(in)) return device.Zeros(meta);
  const Tensor out = device.Empty(meta);
  MoveWeightsParams params;
  params.tokens = grad_row.dims()[0];
  params.k = grad_row.dims()[1];
  params.columns = table_shape.dims()[1];
  params.to_table = direction == Direction::kToTable;
  params.grad_row = Data<int32_t>(grad_row);
  params.column = Data<int32_t>(column);
  params.dtype = KernelDType(out);
  params.in = RawData(in);
  params.out = RawData(out);
  device.Run([&](const auto& context) { MoveWeights(context, params); });
  return out;
}

}  // namespace

Tensor RouteSlots(Device& device, RouteParams params, const Tensor& expert_id,
                  const Tensor& weights, const Tensor& kept_weights, const Tensor& scatter_index,
                  const Tensor& grad_row) {
  const Tensor row = device.Empty(MetaOf(grad_row));
  params.tokens = expert_id.dims()[0];
  params.k = expert_id.dims()[1];
  params.expert_id = RawData(expert_id);
  params.expert_id_dtype = KernelDType(expert_id);
  params.weight = RawData(weights);
  params.weight_dtype = KernelDType(weights);
  params.kept_weight = RawData(kept_weights);
  params.scatter_index = Data<int32_t>(scatter_index);
  params.row = Data<int32_t>(row);
  params.grad_row = Data<int32_t>(grad_row);
  device.Run([&](const auto& context) { Route(context, params); });
  return row;
}

Tensors DispatchGrad(const Tensor& column, const Tensor& grad_row, const Tensor& y_shape,
                     const Tensor& table_shape, const Tensor& dy, const Tensor& dw) {
  const auto out = Checked(DispatchGradInferMeta(MetaOf(grad_row), MetaOf(y_shape),
                                                 MetaOf(table_shape), MetaOf(dy), MetaOf(dw)));
  Device device{{"x", grad_row}, {"y_grad", dy}, {"combine_weights_grad", dw}};
  return {
      Gather(device, MaskedSlots(grad_row, y_shape.dims()[0]), dy, out[0]),
      MoveWeightGradient(device, Direction::kToTable, column, grad_row, table_shape, dw, out[1])};
}

Tensors DispatchDoubleGrad(const Tensor& column, const Tensor& grad_row, const Tensor& y_shape,
                           const Tensor& table_shape, const Tensor& ddx, const Tensor& ddtable) {
  const auto out = Checked(DispatchDoubleGradInferMeta(
      MetaOf(grad_row), MetaOf(y_shape), MetaOf(table_shape), MetaOf(ddx), MetaOf(ddtable)));
  Device device{{"x", grad_row}, {"x_grad_grad", ddx}, {"weights_grad_grad", ddtable}};
  Tensors result{Spread(device, MaskedSlots(grad_row, y_shape.dims()[0]), ddx, out[0]),
                 MoveWeightGradient(device, Direction::kToSlots, column, grad_row, table_shape,
                                    ddtable, out[1]),
                 device.Zeros(out[2]), device.Zeros(out[3]), device.Zeros(out[4])};
  if (IsPresent(column)) result.push_back(device.Zeros(MetaOf(column)));
  return result;
}

}  // namespace moe_ext
