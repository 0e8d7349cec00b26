#include "csrc/ops/experts/products.h"
#include "csrc/ops/experts/stored_weights.h"
#include "csrc/paddle/operator.h"
#include "infermeta/experts/moe_grouped_matmul_infermeta.h"

namespace moe_ext::experts {
namespace {

// y = rows @ weight + bias, where `transposed` says how the parameters enter it.
void MultiplyByParameters(Call& call, const Tensor& rows, bool transposed, Items biases,
                          const Tensor& y) {
  const Tensors& list = call.InList(kParameters);
  const Tensor& counts = call.In(kCounts);
  const Addresses<const void> matrices(list, Layout(call.meta).weights), bias(list, biases);
  const Weights weight = FloatWeights(list[0], matrices.get(), transposed);
  Multiply(call.device, counts,
           {GroupsOf(counts, rows, weight), rows.data, weight, bias.get(), y.data});
}

// dweight [K, M] = transpose(a [N, K]) @ b [N, M], and dbias = the sum of the rows of b.
void SumOuterProducts(Call& call, const Tensor& a, const Tensor& b, PerExpert<void> dweight,
                      DType weight_dtype, PerExpert<void> dbias) {
  const Tensor& counts = call.In(kCounts);
  const Groups groups{counts.as<int64_t>(), counts.dim(0), b.dim(0), a.dim(1), b.dim(1),
                      b.kernel_dtype()};
  WeightGrad(call.device, counts, {groups, a.data, b.data, dweight, weight_dtype, dbias});
}

template <bool kTransposed>
void Forward(Call& call) {
  MultiplyByParameters(call, call.In(kRows), kTransposed, Layout(call.meta).biases, call.Out(kY));
}

template <bool kTransposed>
void Backward(Call& call) {
  const Tensor &rows = call.In(kRows), &dy = call.In(Grad(kY));
  if (!dy.present()) return;
  if (call.Wants(Grad(kRows)))
    MultiplyByParameters(call, dy, !kTransposed, {}, call.Out(Grad(kRows)));
  if (!rows.present()) return;  // the parameters are frozen

  const Layout layout(call.meta);
  const auto gradient = [&](size_t i) { return call.Out(Grad(kParameters), i).data; };
  const Addresses<void> dweight(layout.weights, gradient), dbias(layout.biases, gradient);
  const DType dtype = call.In(kParameters).kernel_dtype();
  if (!kTransposed) return SumOuterProducts(call, rows, dy, dweight.get(), dtype, dbias.get());
  SumOuterProducts(call, dy, rows, dweight.get(), dtype, {});
  SumOuterProducts(call, rows, dy, {}, dtype, dbias.get());
}

void WeightGradAlone(Call& call) {
  const Tensor& out = call.Out(kWeightGrad);
  SumOuterProducts(call, call.In(kRows), call.In(kDy), {out.data}, out.kernel_dtype(), {});
}

const Operator kOperators[] = {{kMoeGroupedMatmul, Forward<false>, Backward<false>},
                               {kTransposedMatmul, Forward<true>, Backward<true>},
                               {kGroupedWeightGrad, WeightGradAlone}};

}  // namespace
}  // namespace moe_ext::experts
