// The checks that both combine operators share.
#pragma once

#include "infermeta/meta.h"

namespace moe_ext {

// Returns y. A null `weight_name` means that there is no weight.
inline MetaTensor CheckCombine(Checker& check, const MetaTensor& x, const MetaTensor& scatter_index,
                               const char* weight_name, const MetaTensor& weight) {
  Shape slots{kUnknown, kUnknown};
  check.Floating("x", x);
  check.Shaped("x", x, "[N, H]", {kUnknown, kUnknown});
  if (weight_name != nullptr) {
    check.Floating(weight_name, weight);
    check.Shaped(weight_name, weight, "[S, k]", slots);
    slots = {weight.dim(0), weight.dim(1)};
  }
  check.Integer("scatter_index", scatter_index);
  check.Shaped("scatter_index", scatter_index, "[S, k]", slots);
  return {{scatter_index.dim(0), x.dim(1)}, x.dtype};
}

}  // namespace moe_ext
