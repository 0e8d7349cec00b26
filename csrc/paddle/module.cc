// The Python module: the operators, and the settings.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "csrc/kernels/common/cpu/block.h"
#include "csrc/kernels/common/cpu/isa.h"
#include "csrc/kernels/common/cpu/thread_pool.h"
#include "csrc/kernels/matmul/backend.h"
#include "csrc/kernels/matmul/cpu/matmul_library.h"
#include "csrc/paddle/device.h"

namespace moe_ext {

void BindOperators(pybind11::module_& module);
void BindPacking(pybind11::module_& module);

PYBIND11_MODULE(_C, module) {
  cpu::StartMatmulLibrary();
  BindOperators(module);
  BindPacking(module);
  module.def("set_num_threads", cpu::SetNumThreads);
  module.def("get_num_threads", cpu::GetNumThreads);
  module.def("set_isa", cpu::SetIsa);
  module.def("get_isa", cpu::GetIsa);
  module.def("supported_isas", cpu::SupportedIsas);
  module.def("matmul_backends", cpu::MatmulBackends);
  module.def("set_cache_limit", cpu::SetCacheLimit);
  module.def("get_cache_limit", cpu::GetCacheLimit);
  module.def("cached_bytes", cpu::CachedBytes);
  module.def("empty_cache", cpu::EmptyCache);
  module.def("set_check_indices", SetCheckIndices);
  module.def("get_check_indices", GetCheckIndices);
}

}  // namespace moe_ext
