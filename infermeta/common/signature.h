// How an operator is declared. Paddle's registrations, for forward and both gradients, the Python
// type checks and the sharding rules all follow from this.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace moe_ext {

class Meta;

// An input or an output. Declare each as `inline constexpr`: its address is its identity.
struct Port {
  enum class Kind {
    kInput,
    kOptionalInput,   // may be None; never trainable, so a trainable one needs its own variant
    kListInput,       // if trainable, it must be kept, and be the only trainable input or joined
    kOutput,          // differentiable
    kConstantOutput,  // indices and the like
    kPrivateOutput,   // for backward alone
  };

  Kind kind;
  const char* name;      // as registered, and so part of the stored format
  const char* argument;  // as in Python, and in error messages
  const char* axes;      // for sharding.h; empty if the operator needs whole tensors
  const Port* shape_of = nullptr;
  std::array<const Port*, 2> sources = {};

  constexpr bool is_input() const { return kind < Kind::kOutput; }

  // For an output that is differentiable in only some of the trainable inputs.
  constexpr Port From(const Port& source, const Port* other_source = nullptr) const {
    return {kind, name, argument, axes, shape_of, {&source, other_source}};
  }
};

constexpr Port Input(const char* name, const char* argument, const char* axes = "") {
  return {Port::Kind::kInput, name, argument, axes};
}

constexpr Port OptionalInput(const char* name, const char* argument, const char* axes = "") {
  return {Port::Kind::kOptionalInput, name, argument, axes};
}

constexpr Port ListInput(const char* name, const char* argument) {
  return {Port::Kind::kListInput, name, argument, ""};
}

constexpr Port Output(const char* name, const char* argument, const char* axes = "") {
  return {Port::Kind::kOutput, name, argument, axes};
}

constexpr Port ConstantOutput(const char* name, const char* argument, const char* axes = "") {
  return {Port::Kind::kConstantOutput, name, argument, axes};
}

constexpr Port PrivateOutput(const char* name, const char* axes = "") {
  return {Port::Kind::kPrivateOutput, name, name, axes};
}

// Paddle's custom operators have no no_need_buffer flag. Keep this empty output, [*shape, 0], in
// place of a tensor of which backward needs only the shape and dtype. It fills itself in.
constexpr Port ShapeOf(const Port& tensor, const char* name) {
  return {Port::Kind::kPrivateOutput, name, tensor.argument, tensor.axes, &tensor};
}

// A port's tensor (order 0), its gradient (1), or the gradient of that (2).
struct Key {
  constexpr Key(const Port& port, int order = 0) : port(&port), order(order) {}
  bool operator==(const Key& other) const { return port == other.port && order == other.order; }

  const Port* port;
  int order;
};

using Keys = std::vector<Key>;

constexpr Key Grad(Key key) { return {*key.port, key.order + 1}; }

using AttributeValue = std::variant<bool, int64_t, float, std::string, std::vector<int64_t>>;

struct AnyAttribute {
  const char* name;  // as registered, and as in Python
  AttributeValue (*empty_value)();
};

// T is an alternative of AttributeValue. Declare each as `inline constexpr`.
template <class T>
struct Attribute : AnyAttribute {
  constexpr Attribute(const char* name) : AnyAttribute{name, Empty} {}
  static AttributeValue Empty() { return T{}; }
};

// One registered op; variants.h generates an operator's set of them. A call takes the variant that
// has the inputs given and, of those, the first with the fewest trainable inputs that will do. So
// the most general one comes first.
struct Variant {
  // Part of the stored format. If "", Paddle is not told of it: it runs in dygraph without a graph,
  // and its lists may be empty.
  std::string name;
  Keys inputs;
  Keys outputs;    // the private ones last
  Keys trainable;  // the inputs that get a gradient, in the order of `inputs`; others are detached
  Keys kept;       // the inputs and outputs that backward reads
  // Paddle returns the gradient of a list only from an op that returns no other. With this, the
  // trainable inputs are registered as one list of this name, and the attribute `frozen` says which
  // items need no gradient. The operator's own code sees neither. The trainable inputs must come
  // first in `inputs` and `kept`, and end in their only list.
  const char* joined_as = nullptr;
};

struct Signature {
  const char* name;  // for paddle_moe_ext._call.call
  // Checks the inputs, and sets every output even if a check fails.
  void (*infer_meta)(Meta&);
  std::vector<const AnyAttribute*> attributes;
  std::vector<Variant> variants;
  // Backward knows the ports that are kept, by value or by shape. This sets the other trainable
  // inputs and differentiable outputs from those. By default, infer_meta does.
  void (*recover)(Meta&) = nullptr;
};

}  // namespace moe_ext
