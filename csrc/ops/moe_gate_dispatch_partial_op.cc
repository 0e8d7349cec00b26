#include "csrc/ops/dispatch.h"
#include "csrc/ops/register.h"
#include "infermeta/moe_gate_dispatch_partial_infermeta.h"

namespace moe_ext {
namespace {

void CheckExpertIds(const Tensor& host_ids, int64_t experts) {
  const void* ids = RawData(host_ids);
  const DType dtype = KernelDType(host_ids);
  for (int64_t slot = 0, slots = host_ids.numel(); slot < slots; ++slot) {
    const int64_t id = LoadIndex(ids, dtype, slot);
    if (IsInside(id, experts)) continue;
    const int64_t k = host_ids.dims()[1];
    RaiseIndexError("expert_id" + ToString({slot / k, slot % k}) + " is " + std::to_string(id) +
                    ", but must be in [0, num_experts = " + std::to_string(experts) + ")");
  }
}

}  // namespace

Tensors MoeGateDispatchPartialKernel(const Tensor& x, const Tensor& weights,
                                     const Tensor& expert_id, int64_t k, int64_t capacity,
                                     int64_t experts, bool use_pad, int64_t first_expert,
                                     int64_t end_expert, bool reverse) {
  const auto out = Checked(
      MoeGateDispatchPartialInferMeta(MetaOf(x), MetaOf(weights), MetaOf(expert_id), k, capacity,
                                      experts, use_pad, first_expert, end_expert, reverse));
  Device device{{"x", x}, {"combine_weights", weights}, {"expert_id", expert_id}};
  // Without padding the row count is read back anyway.
  if (device.checks_indices() || !use_pad) CheckExpertIds(device.OnHost(expert_id), experts);
  const Tensor kept_weights = device.Empty(out[1]), scatter_index = device.Empty(out[2]),
               count = device.Empty(out[4]), local_count = device.Empty(out[5]),
               grad_row = device.Empty(out[6]), row_end = device.Empty(out[4]);

  RouteParams route;
  route.experts = experts;
  route.first_expert = first_expert;
  route.end_expert = end_expert;
  route.capacity = capacity;
  route.drop_order = reverse ? SlotOrder::kByChoiceReversed : SlotOrder::kByChoice;
  route.rows_by_token = true;
  route.layout = use_pad ? RowLayout::kPadded : RowLayout::kPacked;
  route.count = Data<int64_t>(count);
  route.row_end = Data<int64_t>(row_end);
  route.local_count = Data<int64_t>(local_count);
  const Tensor row =
      RouteSlots(device, route, expert_id, weights, kept_weights, scatter_index, grad_row);

  MetaTensor y = out[0];
  if (!use_pad) y.shape[0] = experts == 0 ? 0 : Data<int64_t>(device.OnHost(row_end))[experts - 1];
  const int64_t rows = y.dim(0);
  const Tensor token = device.Empty(MetaTensor{{rows}, out[3].dtype});
  const TokenOfRowParams inverse{x.dims()[0], k, rows, Data<int32_t>(row), Data<int32_t>(token)};
  device.Run([&](const auto& context) { TokenOfRow(context, inverse); });

  return {Spread(device, MaskedSlots(row, rows), x, y),
          kept_weights,
          scatter_index,
          token,
          count,
          local_count,
          grad_row,
          device.Empty(ShapeCarrier(y)),
          device.Empty(out[8])};
}

Tensors DispatchGradKernel(const Tensor& grad_row, const Tensor& y_shape, const Tensor& table_shape,
                           const Tensor& dy, const Tensor& dw) {
  return DispatchGrad({}, grad_row, y_shape, table_shape, dy, dw);
}

Tensors DispatchDoubleGradKernel(const Tensor& grad_row, const Tensor& y_shape,
                                 const Tensor& table_shape, const Tensor& ddx, const Tensor& ddw) {
  return DispatchDoubleGrad({}, grad_row, y_shape, table_shape, ddx, ddw);
}

}  // namespace moe_ext

using paddle::Grad;

// clang-format off
PD_BUILD_OP(moe_ext_gate_dispatch_partial)
    .Inputs({"X", "CombineWeights", "ExpertId"})
    .Attrs({"k: int64_t", "capacity: int64_t", "num_experts: int64_t", "use_pad: bool",
            "expert_start_index: int64_t", "expert_end_index: int64_t", "reverse_token_drop: bool"})
    .Outputs({"Y", "CombineWeightsOut", "ScatterIndex", "ScatterIndexRev", "ExpertOffset",
              "ExpertNumsLocal", "GradRow", "YShape", "TableShape"})
    MOE_FUNCTIONS(MoeGateDispatchPartial);

PD_BUILD_GRAD_OP(moe_ext_gate_dispatch_partial)
    .Inputs({"GradRow", "YShape", "TableShape", Grad("Y"), Grad("CombineWeightsOut")})
    .Outputs({Grad("X"), Grad("CombineWeights")})
    MOE_FUNCTIONS(DispatchGrad);

PD_BUILD_DOUBLE_GRAD_OP(moe_ext_gate_dispatch_partial)
    .Inputs({"GradRow", "YShape", "TableShape", Grad(Grad("X")), Grad(Grad("CombineWeights"))})
    .Outputs({Grad(Grad("Y")), Grad(Grad("CombineWeightsOut")), Grad("GradRow"), Grad("YShape"),
              Grad("TableShape")})
    MOE_FUNCTIONS(DispatchDoubleGrad);
// clang-format on
