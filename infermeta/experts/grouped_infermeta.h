// What the grouped matmuls share, however their weights are stored.
#pragma once

#include "infermeta/common/meta.h"

namespace moe_ext::experts {

inline constexpr Port kRows = Input("Rows", "rows");
inline constexpr Port kCounts = Input("Counts", "counts");
inline constexpr Port kY = Output("Y", "y");
inline constexpr Port kRowsShape = ShapeOf(kRows, "RowsShape");

// The items of a list input that hold a weight or a bias: one for each expert, one for all, or
// none.
struct Items {
  size_t first = 0, count = 0;
  bool listed = false;
};

inline void CheckRowsAndCounts(Meta& op) {
  op.Floating(op[kRows]);
  op.Shaped(op[kRows], "[N, K]", {kUnknown, kUnknown});
  op.HasDType(op[kCounts], {"int64"});
  op.Shaped(op[kCounts], "[E]", {kUnknown});
}

// `expected` is one expert's array, and `axes` how the docs write its shape, such as "K, M". The
// messages show a matrix that is stored `transposed` as the user passed it: transposed again.
inline void CheckPerExpert(Meta& op, const MetaTensors& list, Items items, int64_t experts,
                           MetaTensor expected, const char* axes, bool transposed = false) {
  const auto turned = [&](Shape shape) {
    if (transposed && shape.size() >= 2) std::swap(shape.end()[-2], shape.back());
    return shape;
  };
  if (items.listed && experts != kUnknown && static_cast<int64_t>(items.count) != experts) {
    op.Fail(expected.name + (" must hold a tensor for each of the " + std::to_string(experts)) +
            " experts, but holds " + std::to_string(items.count));
  }
  if (!items.listed) expected.shape.insert(expected.shape.begin(), experts);
  const Shape stored = turned(expected.shape);
  for (size_t i = 0; i < items.count; ++i) {
    const MetaTensor& item = list[items.first + i];
    if (item.shape == stored && item.dtype == expected.dtype) continue;
    const std::string name = expected.name + (items.listed ? "[" + std::to_string(i) + "]" : "");
    const MetaTensor named{turned(item.shape), item.dtype, name.c_str()};
    op.HasDType(named, {expected.dtype});
    op.Shaped(named, ((items.listed ? "[" : "[E, ") + std::string(axes) + "]").c_str(),
              expected.shape);
  }
}

// Checks float weights for `rows` [..., K], and returns M.
inline int64_t InferFloatWeights(Meta& op, const MetaTensors& list, Items items, int64_t experts,
                                 const MetaTensor& rows, const char* name, bool transposed) {
  const MetaTensor& first = list[items.first];
  const int64_t columns = first.dim(transposed ? -2 : -1);
  const bool widened =
      rows.dtype == "float32" && (first.dtype == "bfloat16" || first.dtype == "float16");
  const MetaTensor matrix{{rows.dim(-1), columns}, widened ? first.dtype : rows.dtype, name};
  CheckPerExpert(op, list, items, experts, matrix, "K, M", transposed);
  return columns;
}

}  // namespace moe_ext::experts
