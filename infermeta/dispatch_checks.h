// The checks that both dispatch operators share.
#pragma once

#include "infermeta/meta.h"

namespace moe_ext {

// Returns the number of tokens. Rows, slots and experts are all named by int32 outputs.
inline int64_t CheckDispatch(Checker& check, const MetaTensor& x, int64_t k, int64_t capacity,
                             int64_t experts) {
  check.Floating("x", x);
  check.Shaped("x", x, "[S, H]", {kUnknown, kUnknown});
  check.InRange("k", k, 0, experts, "the number of experts");
  check.InRange("capacity", capacity, 0, kUnknown, "");
  check.FitsInt32("the number of experts", experts);
  check.FitsInt32("the number of tokens", x.dim(0));
  check.FitsInt32("the number of slots, S * k,", Product(x.dim(0), k));
  return x.dim(0);
}

inline int64_t PaddedRows(Checker& check, int64_t experts, int64_t capacity) {
  const int64_t rows = Product(experts, capacity);
  check.FitsInt32("the number of rows, experts * capacity,", rows);
  return rows;
}

}  // namespace moe_ext
