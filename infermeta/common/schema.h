// The inputs and outputs of a variant's forward op, gradient op and second-order op.
#pragma once

#include "infermeta/common/variants.h"

namespace moe_ext {

// The last attribute of a joined variant: the positions in its list that need no gradient.
inline constexpr Attribute<std::vector<int64_t>> kFrozenItems{"frozen"};

struct Schema {
  Schema(const Signature& signature, const Variant& variant, int order);

  // Whether the operator can run on shards.
  bool sharded() const { return *variant.inputs[0].port->axes != '\0'; }
  // Whether Paddle knows this key only as an item at the front of the list that follows it.
  bool LeadsList(Key key) const;

  const Signature& signature;
  const Variant& variant;
  const int order;  // of the derivative
  Keys inputs, outputs;
  std::vector<const AnyAttribute*> attributes;
};

bool Contains(const Keys& keys, Key key);

// What is wrong with a declaration, or empty.
std::string FindFault(const Signature& signature, const Variant& variant);

}  // namespace moe_ext
