// The CPU kernels that need oneDNN.
#include <dlfcn.h>

#include <stdexcept>

#include "tests/support/native/calls/matmul_arguments.h"

namespace moe_ext::testing {

#if defined(__x86_64__)
// In the package, importing Paddle does this.
MOE_CALL(LoadLibrary) {
  if (dlopen(call.Get<std::string>("path").c_str(), RTLD_LAZY) == nullptr) {
    throw std::runtime_error(dlerror());
  }
}
#endif

MOE_CALL(GroupedWeightGrad) {
  std::vector<void*> weights, biases;
  GroupedWeightGradParams p;
  p.groups = ReadGroups(call);
  p.dweight = ReadPerExpert(call, "dweight", weights);
  p.dbias = ReadPerExpert(call, "dbias", biases);
  call.ReadAll("x dy weight_dtype", p.x, p.dy, p.weight_dtype);
  GroupedWeightGrad(context, p);
}

}  // namespace moe_ext::testing
