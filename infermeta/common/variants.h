// Generates an operator's variants from its most general one.
//
// Paddle does not tell a gradient op which gradients are wanted, and an input that has a gradient
// cannot be optional. So each such choice is a registered op of its own, with a suffix on its name.
#pragma once

#include "infermeta/common/signature.h"

namespace moe_ext {

// How a variant differs from the general one.
struct Option {
  const char* suffix = "";
  const Port* absent = nullptr;
  const Port* frozen = nullptr;
  const Port* kept_shape = nullptr;
  const char* joined_as = nullptr;
};

constexpr Option Unchanged(const char* suffix = "") { return {suffix}; }

// Lacks `input`, and the outputs that follow from it alone.
constexpr Option Without(const Port& input, const char* suffix = "") { return {suffix, &input}; }

// Gives `input` no gradient. If backward then needs only the shape of a kept tensor, `kept_shape`
// is the ShapeOf to keep in its place.
constexpr Option Frozen(const Port& input, const char* suffix, const Port* kept_shape = nullptr) {
  return {suffix, nullptr, &input, kept_shape};
}

// For a list that trains beside other inputs: see Variant::joined_as.
constexpr Option JoinedAs(const char* list_name, const char* suffix = "") {
  return {suffix, nullptr, nullptr, nullptr, list_name};
}

// A variant for each way to take one option of every choice. Its name is that of `general`,
// followed by the suffixes of those options.
std::vector<Variant> Variants(const Variant& general,
                              std::initializer_list<std::initializer_list<Option>> choices);

}  // namespace moe_ext
