#include "infermeta/common/variants.h"

#include <algorithm>

namespace moe_ext {
namespace {

// Also drops the ports that exist only because of `port`.
void Drop(Keys& keys, const Port* port) {
  const auto depends = [&](Key key) {
    const auto& [source, other_source] = key.port->sources;
    return key.port == port || key.port->shape_of == port || (source == port && !other_source);
  };
  keys.erase(std::remove_if(keys.begin(), keys.end(), depends), keys.end());
}

Variant With(Variant variant, const Option& option) {
  variant.name += option.suffix;
  if (option.absent) {
    for (Keys* keys : {&variant.inputs, &variant.outputs, &variant.trainable, &variant.kept}) {
      Drop(*keys, option.absent);
    }
  }
  if (option.frozen) Drop(variant.trainable, option.frozen);
  if (const Port* shape = option.kept_shape) {
    variant.outputs.push_back(*shape);
    std::replace(variant.kept.begin(), variant.kept.end(), Key(*shape->shape_of), Key(*shape));
  }
  if (option.joined_as) variant.joined_as = option.joined_as;
  return variant;
}

}  // namespace

std::vector<Variant> Variants(const Variant& general,
                              std::initializer_list<std::initializer_list<Option>> choices) {
  std::vector<Variant> variants{general};
  for (const auto& choice : choices) {
    std::vector<Variant> next;
    for (const Variant& variant : variants) {
      for (const Option& option : choice) next.push_back(With(variant, option));
    }
    variants = std::move(next);
  }
  return variants;
}

}  // namespace moe_ext
