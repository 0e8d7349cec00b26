#include "infermeta/common/schema.h"

#include <algorithm>
#include <string_view>

namespace moe_ext {
namespace {

using Kind = Port::Kind;

Keys GradientInputs(const Variant& variant) {
  Keys inputs = variant.kept;
  for (Key output : variant.outputs) {
    if (output.port->kind == Kind::kOutput) inputs.push_back(Grad(output));
  }
  return inputs;
}

bool IsDifferentiable(const Variant& variant, Key key) {
  return key.port->kind == Kind::kOutput || Contains(variant.trainable, *key.port);
}

bool StartsWith(const Keys& keys, const Keys& start) {
  return keys.size() >= start.size() && std::equal(start.begin(), start.end(), keys.begin());
}

// If so, backward is linear in the outputs' gradients, and second order does not need those.
bool KeepsOnlyConstants(const Variant& variant) {
  return std::none_of(variant.kept.begin(), variant.kept.end(),
                      [&](Key key) { return IsDifferentiable(variant, key); });
}

}  // namespace

bool Contains(const Keys& keys, Key key) {
  return std::find(keys.begin(), keys.end(), key) != keys.end();
}

Schema::Schema(const Signature& signature, const Variant& variant, int order)
    : signature(signature), variant(variant), order(order), attributes(signature.attributes) {
  if (variant.joined_as) attributes.push_back(&kFrozenItems);
  if (order == 0) {
    inputs = variant.inputs;
    outputs = variant.outputs;
    return;
  }
  if (order == 1) {
    inputs = GradientInputs(variant);
    for (Key input : variant.trainable) outputs.push_back(Grad(input));
  } else {
    inputs = KeepsOnlyConstants(variant) ? variant.kept : GradientInputs(variant);
    for (Key input : variant.trainable) inputs.push_back(Grad(Grad(input)));
    // A forward output that backward took needs a gradient too, or Paddle gives None for the rest.
    for (Key input : GradientInputs(variant)) {
      if (!input.port->is_input() || IsDifferentiable(variant, input)) {
        outputs.push_back(Grad(input));
      }
    }
  }
  std::stable_partition(inputs.begin(), inputs.end(),
                        [](Key key) { return key.port->kind != Kind::kOptionalInput; });
}

bool Schema::LeadsList(Key key) const {
  return variant.joined_as && key.port->kind == Kind::kInput &&
         Contains(variant.trainable, *key.port);
}

std::string FindFault(const Signature& signature, const Variant& variant) {
  const auto fault = [&](Key key, const char* what) {
    return variant.name + " of " + signature.name + ": " + key.port->name + what;
  };
  const bool sharded = Schema(signature, variant, 0).sharded();
  for (const Keys* keys : {&variant.inputs, &variant.outputs}) {
    for (Key key : *keys) {
      const std::string_view axes = key.port->axes;
      if (key.port->is_input() != (keys == &variant.inputs)) return fault(key, " is misplaced");
      if (axes.empty() == sharded) return fault(key, " must name its axes if any port does");
      if (axes.find('s') != axes.npos && axes[0] != 's') return fault(key, " must lead with s");
    }
  }
  auto next_input = variant.inputs.begin();
  for (Key key : variant.trainable) {
    next_input = std::find(next_input, variant.inputs.end(), key);
    if (next_input == variant.inputs.end()) return fault(key, " is no input, or is out of order");
    if (key.port->kind == Kind::kOptionalInput) return fault(key, " is optional and trainable");
    const bool is_list = key.port->kind == Kind::kListInput;
    if (variant.joined_as) {
      if (is_list != (key == variant.trainable.back()) ||
          !StartsWith(variant.inputs, variant.trainable) ||
          !StartsWith(variant.kept, variant.trainable)) {
        return fault(key, " cannot be joined; see Variant::joined_as");
      }
    } else if (is_list && (variant.trainable.size() > 1 || !Contains(variant.kept, key))) {
      return fault(key, " must be kept, and the only trainable input");
    }
    // A missing kept tensor is how a second backward pass is noticed.
    if (variant.kept.empty()) return fault(key, " is trainable, but nothing is kept");
  }
  for (Key key : variant.kept) {
    if (!Contains(variant.inputs, key) && !Contains(variant.outputs, key)) {
      return fault(key, " is kept, but is neither an input nor an output");
    }
  }
  return "";
}

}  // namespace moe_ext
