#include "csrc/kernels/cpu/isa.h"

#include <atomic>
#include <stdexcept>

namespace moe_ext::cpu {
namespace {

struct Isa {
  const char* name;
  RowLoops (*loops)(DType);
};

const std::vector<Isa> supported = [] {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    isas.push_back({"avx512", Avx512Loops});
  }
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) isas.push_back({"avx2", Avx2Loops});
#elif defined(__aarch64__)
  isas.push_back({"neon", NeonLoops});
#endif
  isas.push_back({"portable", PortableLoops});
  return isas;
}();

std::atomic<size_t> current{0};

}  // namespace

std::vector<std::string> SupportedIsas() {
  std::vector<std::string> names;
  for (const Isa& isa : supported) names.push_back(isa.name);
  return names;
}

std::string GetIsa() { return supported[current].name; }

void SetIsa(const std::string& name) {
  std::string choices;
  for (size_t i = 0; i < supported.size(); ++i) {
    if (name == supported[i].name) {
      current = i;
      return;
    }
    choices += (i ? ", " : "") + std::string(supported[i].name);
  }
  throw std::invalid_argument("instruction set '" + name +
                              "' is not available on this processor; choose from " + choices);
}

RowLoops CurrentLoops(DType dtype) { return supported[current].loops(dtype); }

}  // namespace moe_ext::cpu
