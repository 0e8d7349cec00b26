// Adapts an InferMeta function and a sharding rule to the callbacks of Paddle's op builder.
#pragma once

#include <tuple>
#include <utility>

#include "csrc/ops/tensor.h"
#include "paddle/phi/api/ext/op_meta_info.h"

#if MOE_PADDLE_MAJOR >= 3
#include "paddle/phi/api/ext/spmd_infer.h"
#endif

namespace moe_ext {

template <auto kInferMeta>
struct MetaCallbacks;

// InferMeta takes the op's inputs and then its attributes, in order.
template <class... Args, Inferred (*kInferMeta)(Args...)>
struct MetaCallbacks<kInferMeta> {
  using Attrs = std::vector<paddle::any>;
  using DTypes = std::vector<phi::DataType>;
  static constexpr size_t kInputs = (std::is_same_v<Args, const MetaTensor&> + ...);

  static std::vector<Shape> InferShape(const std::vector<Shape>& shapes,
                                       const std::vector<std::vector<Shape>>&, const Attrs& attrs) {
    std::vector<MetaTensor> inputs(kInputs);
    for (size_t i = 0; i < std::min(kInputs, shapes.size()); ++i) inputs[i].shape = shapes[i];
    std::vector<Shape> result;
    for (MetaTensor& output : Call(inputs, attrs, std::index_sequence_for<Args...>())) {
      result.push_back(std::move(output.shape));
    }
    return result;
  }

  static DTypes InferDtype(const DTypes& dtypes, const std::vector<DTypes>&, const Attrs& attrs) {
    std::vector<MetaTensor> inputs(kInputs);
    for (size_t i = 0; i < std::min(kInputs, dtypes.size()); ++i) {
      inputs[i].dtype = DTypeName(dtypes[i]);
    }
    DTypes result;
    for (const MetaTensor& output : Call(inputs, attrs, std::index_sequence_for<Args...>())) {
      result.push_back(DTypeNamed(output.dtype));
    }
    return result;
  }

 private:
  // Errors are left to the Python wrapper and the kernel: Paddle aborts if a callback throws.
  template <size_t... kIndex>
  static std::vector<MetaTensor> Call(const std::vector<MetaTensor>& inputs, const Attrs& attrs,
                                      std::index_sequence<kIndex...>) {
    return kInferMeta(Argument<Args, kIndex>(inputs, attrs)...).outputs;
  }

  template <class Arg, size_t kIndex>
  static Arg Argument(const std::vector<MetaTensor>& inputs, const Attrs& attrs) {
    if constexpr (kIndex < kInputs) {
      return inputs[kIndex];
    } else {
      return paddle::any_cast<Arg>(attrs[kIndex - kInputs]);
    }
  }
};

#if MOE_PADDLE_MAJOR >= 3
phi::distributed::SpmdInfo InferSpmd(const char* rule,
                                     const std::vector<paddle::CustomSpmdInferTensorArg>& inputs);
#define MOE_SHARDING(rule) \
  .SetInferSpmdFn([](const auto& inputs, const auto&) { return moe_ext::InferSpmd(rule, inputs); })
#else
#define MOE_SHARDING(rule)
#endif

}  // namespace moe_ext

// Attaches <name>Kernel and <name>InferMeta to an op builder.
#define MOE_FUNCTIONS(name)                                                          \
  .SetKernelFn(PD_KERNEL(moe_ext::name##Kernel))                                     \
      .SetInferShapeFn(moe_ext::MetaCallbacks<moe_ext::name##InferMeta>::InferShape) \
      .SetInferDtypeFn(moe_ext::MetaCallbacks<moe_ext::name##InferMeta>::InferDtype)
