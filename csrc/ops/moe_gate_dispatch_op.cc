#include "csrc/ops/dispatch.h"
#include "csrc/ops/register.h"
#include "infermeta/moe_gate_dispatch_infermeta.h"

namespace moe_ext {

Tensors MoeGateDispatchKernel(const Tensor& x, const Tensor& gate_logits, const Tensor& corr_bias,
                              int64_t k, int64_t capacity, bool use_pad) {
  const auto out = Checked(MoeGateDispatchInferMeta(MetaOf(x), MetaOf(gate_logits),
                                                    MetaOf(corr_bias), k, capacity, use_pad));
  Device device{{"x", x}, {"gate_logits", gate_logits}, {"corr_bias", corr_bias}};
  const Tensor weights = device.Empty(out[1]), scatter_index = device.Empty(out[2]),
               expert_offset = device.Empty(out[3]), expert_id = device.Empty(out[4]),
               grad_row = device.Empty(out[5]), count = device.Empty(out[3]),
               row_end = device.Empty(out[3]);

  const TopKParams choice{x.dims()[0],
                          k,
                          gate_logits.dims()[1],
                          Data<float>(gate_logits),
                          Data<float>(corr_bias),
                          Data<int32_t>(expert_id),
                          Data<float>(weights)};
  device.Run([&](const auto& context) { TopK(context, choice); });

  RouteParams route;
  route.experts = route.end_expert = choice.experts;
  route.capacity = capacity;
  route.drop_order = use_pad ? SlotOrder::kByChoice : SlotOrder::kByToken;
  route.layout = use_pad ? RowLayout::kPadded : RowLayout::kSpaced;
  route.count = Data<int64_t>(count);
  route.row_end = Data<int64_t>(row_end);
  route.running_count = Data<int64_t>(expert_offset);
  const Tensor row =
      RouteSlots(device, route, expert_id, weights, weights, scatter_index, grad_row);

  return {Spread(device, MaskedSlots(row, out[0].dim(0)), x, out[0]),
          weights,
          scatter_index,
          expert_offset,
          expert_id,
          grad_row,
          device.Empty(out[6]),
          device.Empty(out[7])};
}

Tensors MoeGateDispatchGradKernel(const Tensor& expert_id, const Tensor& grad_row,
                                  const Tensor& y_shape, const Tensor& table_shape,
                                  const Tensor& dy, const Tensor& dw) {
  return DispatchGrad(expert_id, grad_row, y_shape, table_shape, dy, dw);
}

Tensors MoeGateDispatchDoubleGradKernel(const Tensor& expert_id, const Tensor& grad_row,
                                        const Tensor& y_shape, const Tensor& table_shape,
                                        const Tensor& ddx, const Tensor& ddtable) {
  return DispatchDoubleGrad(expert_id, grad_row, y_shape, table_shape, ddx, ddtable);
}

}  // namespace moe_ext

using paddle::Grad;

// clang-format off
PD_BUILD_OP(moe_ext_gate_dispatch)
    .Inputs({"X", "GateLogits", paddle::Optional("CorrBias")})
    .Attrs({"k: int64_t", "capacity: int64_t", "use_pad: bool"})
    .Outputs({"Y", "CombineWeights", "ScatterIndex", "ExpertOffset", "ExpertId", "GradRow",
              "YShape", "TableShape"})
    MOE_FUNCTIONS(MoeGateDispatch);

PD_BUILD_GRAD_OP(moe_ext_gate_dispatch)
    .Inputs({"ExpertId", "GradRow", "YShape", "TableShape", Grad("Y"), Grad("CombineWeights")})
    .Outputs({Grad("X"), Grad("GateLogits")})
    MOE_FUNCTIONS(MoeGateDispatchGrad);

PD_BUILD_DOUBLE_GRAD_OP(moe_ext_gate_dispatch)
    .Inputs({"ExpertId", "GradRow", "YShape", "TableShape", Grad(Grad("X")),
             Grad(Grad("GateLogits"))})
    .Outputs({Grad(Grad("Y")), Grad(Grad("CombineWeights")), Grad("GradRow"), Grad("YShape"),
              Grad("TableShape"), Grad("ExpertId")})
    MOE_FUNCTIONS(MoeGateDispatchDoubleGrad);
// clang-format on
