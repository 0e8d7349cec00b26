// The grouped matmul with float weights.
#pragma once

#include "infermeta/common/variants.h"
#include "infermeta/experts/grouped_infermeta.h"

namespace moe_ext::experts {

inline constexpr Port kParameters = ListInput("Parameters", "parameters");  // weights, then biases

// The length of each list; 0 for a stacked tensor, and for no bias.
inline constexpr Attribute<int64_t> kListedWeights{"listed_weights"};
inline constexpr Attribute<int64_t> kListedBiases{"listed_biases"};

// Where the weights and the biases lie among the parameters.
struct Layout {
  explicit Layout(const Meta& op) {
    const size_t listed_weights = op[kListedWeights], listed_biases = op[kListedBiases];
    const size_t size = op.List(kParameters).size();
    weights = {0, listed_weights > 0 ? listed_weights : 1, listed_weights > 0};
    const size_t end = weights.count;
    biases = {end, listed_biases > 0 ? listed_biases : size > end, listed_biases > 0};
    fits = listed_weights <= size && listed_biases <= size && end + biases.count == size;
  }

  Items weights, biases;
  bool fits;
};

// With kTransposed, the weights are given as [E, M, K].
template <bool kTransposed>
void MoeGroupedMatmulInferMeta(Meta& op) {
  const MetaTensor& rows = op[kRows];
  const MetaTensors& list = op.List(kParameters);
  const Layout layout(op);
  const int64_t experts = op[kCounts].dim(0);
  int64_t columns = kUnknown;
  CheckRowsAndCounts(op);
  if (layout.fits) {
    columns = InferFloatWeights(op, list, layout.weights, experts, rows, "weight", kTransposed);
    CheckPerExpert(op, list, layout.biases, experts, {{columns}, rows.dtype, "bias"}, "M");
  } else {
    op.Fail("listed_weights and listed_biases do not match the inputs");
  }
  op.Set(kY, {{rows.dim(0), columns}, rows.dtype});
}

template <bool kTransposed>
Signature GroupedMatmulSignature(const std::string& registered_name, const char* name) {
  const Keys inputs{kRows, kParameters, kCounts};
  return {name,
          MoeGroupedMatmulInferMeta<kTransposed>,
          {&kListedWeights, &kListedBiases},
          Variants({registered_name, inputs, {kY}, {kRows, kParameters}, inputs},
                   {{JoinedAs("Operands"), Frozen(kParameters, "_frozen", &kRowsShape)}})};
}

inline const Signature kMoeGroupedMatmul =
    GroupedMatmulSignature<false>("moe_ext_grouped_matmul", "moe_grouped_matmul");
inline const Signature kTransposedMatmul =
    GroupedMatmulSignature<true>("moe_ext_transposed_matmul", "transposed_matmul");

// The gradient of the weights on its own, for Paddle's batched_gemm with trans_lhs.
inline constexpr Port kDy = Input("Dy", "y_grad");
inline constexpr Port kWeightGrad = ConstantOutput("WeightGrad", "weight_grad");

inline void WeightGradInferMeta(Meta& op) {
  const MetaTensor &rows = op[kRows], &dy = op[kDy];
  CheckRowsAndCounts(op);
  op.HasDType(dy, {rows.dtype});
  op.Shaped(dy, "[N, M]", {rows.dim(0), kUnknown});
  op.Set(kWeightGrad, {{op[kCounts].dim(0), rows.dim(1), dy.dim(1)}, rows.dtype});
}

inline const Signature kGroupedWeightGrad{"grouped_weight_grad",
                                          WeightGradInferMeta,
                                          {},
                                          {{"", {kRows, kDy, kCounts}, {kWeightGrad}, {}, {}}}};

}  // namespace moe_ext::experts
