#include "tests/support/native/calls/matmul_arguments.h"

namespace moe_ext::testing {

MOE_CALL(CheckLibraryMultiplies) { CheckLibraryMultiplies(context, call.Get<DType>("dtype")); }

}  // namespace moe_ext::testing
