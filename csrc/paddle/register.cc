#include "csrc/paddle/register.h"

#include <stdexcept>
#include <utility>

#include "csrc/paddle/callbacks.h"

namespace moe_ext {
namespace {

// In the order of AttributeValue.
constexpr const char* kAttributeTypes[] = {"bool", "int64_t", "float", "std::string",
                                           "std::vector<int64_t>"};

constexpr size_t kMaxOps = 256;
std::vector<RegisteredOp> ops;

bool ReturnsList(const Schema& schema) {
  const Key first = schema.outputs[0];
  return first.port->kind == Port::Kind::kListInput || schema.LeadsList(first);
}

// Paddle takes bare function pointers, so each op needs functions of its own.
template <size_t kOp>
void AttachCallbacks(paddle::OpMetaInfoBuilder& builder) {
  builder.SetKernelFn([](auto* context) { RunKernel(ops[kOp], *context); });
  // Paddle refuses a list from a shape callback. Without one, a gradient is like its input.
  if (ReturnsList(ops[kOp].schema)) return;
  builder.SetInferShapeFn([](const auto& shapes, const auto& lists, const auto& attributes) {
    return InferShapes(ops[kOp].schema, shapes, lists, attributes);
  });
  builder.SetInferDtypeFn([](const auto& dtypes, const auto& lists, const auto& attributes) {
    return InferDTypes(ops[kOp].schema, dtypes, lists, attributes);
  });
#if MOE_PADDLE_MAJOR >= 3
  builder.SetInferSpmdFn([](const auto& inputs, const auto& attributes) {
    return InferSpmd(ops[kOp].schema, inputs, attributes);
  });
#endif
}

template <size_t... kOp>
void AttachCallbacks(size_t op, paddle::OpMetaInfoBuilder& builder, std::index_sequence<kOp...>) {
  static constexpr void (*kAttachers[])(paddle::OpMetaInfoBuilder&) = {AttachCallbacks<kOp>...};
  kAttachers[op](builder);
}

std::string NameOf(const Variant& variant, Key key) {
  const bool joined = variant.joined_as && Contains(variant.trainable, *key.port);
  std::string name = joined ? variant.joined_as : key.port->name;
  if (key.port->kind == Port::Kind::kOptionalInput) name = paddle::Optional(name);
  if (key.port->kind == Port::Kind::kListInput) name = paddle::Vec(name);
  for (int order = 0; order < key.order; ++order) name = paddle::Grad(name);
  return name;
}

void Register(const Operator& op, const Variant& variant, int order) {
  if (ops.size() == kMaxOps) throw std::length_error("raise kMaxOps in register.cc");
  const Schema& schema =
      ops.emplace_back(RegisteredOp{{op.signature, variant, order}, op.bodies[order]}).schema;
  if (variant.name.empty()) return;
  std::vector<std::string> inputs, outputs, attributes;
  for (Key key : schema.inputs) {
    if (!schema.LeadsList(key)) inputs.push_back(NameOf(variant, key));
  }
  for (Key key : schema.outputs) {
    if (schema.LeadsList(key)) continue;
    // Paddle refuses a name that the gradient op has already.
    const bool taken = order == 2 && key.order == 1 &&
                       (key.port->is_input() || key.port->kind == Port::Kind::kOutput);
    outputs.push_back(taken ? paddle::New(NameOf(variant, key)) : NameOf(variant, key));
  }
  for (const AnyAttribute* attribute : schema.attributes) {
    attributes.push_back(attribute->name + std::string(": ") +
                         kAttributeTypes[attribute->empty_value().index()]);
  }
  paddle::OpMetaInfoBuilder builder(std::string(variant.name), order);
  builder.Inputs(std::move(inputs)).Outputs(std::move(outputs)).Attrs(std::move(attributes));
  AttachCallbacks(ops.size() - 1, builder, std::make_index_sequence<kMaxOps>());
}

}  // namespace

const std::vector<RegisteredOp>& RegisterOperators() {
  for (const Operator* op : Operator::All()) {
    for (const Variant& variant : op->signature.variants) {
      const std::string fault = FindFault(op->signature, variant);
      if (!fault.empty()) throw std::invalid_argument(fault);
      if (!variant.trainable.empty() && op->bodies[1] == nullptr) {
        throw std::invalid_argument(variant.name + " is trainable but has no backward");
      }
      // Second order is registered even to raise, as Paddle would drop its gradients silently.
      for (int order = 0; order < (variant.trainable.empty() ? 1 : 3); ++order) {
        Register(*op, variant, order);
      }
    }
  }
  return ops;
}

}  // namespace moe_ext
