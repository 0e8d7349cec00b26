#include "csrc/kernels/matmul/cpu/matmul_library.h"

#include <dlfcn.h>

#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "csrc/kernels/common/cpu/isa.h"

namespace moe_ext::cpu {
namespace {

// Row-major BLAS: transpose a, transpose b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc.
using Gemm = int (*)(char, char, int64_t, int64_t, int64_t, float, const void*, int64_t,
                     const void*, int64_t, float, float*, int64_t);
constexpr int kSuccess = 0, kOutOfMemory = 1;
// The bits of dnnl_cpu_isa_t that AVX512-BF16 and all later sets have. Before them, oneDNN lacks
// bfloat16 or emulates it at less than its float32 speed.
constexpr int kNativeBFloat16 = 0xe7;

struct OpenMp {
  int (*get_threads)();
  void (*set_threads)(int);
};

template <class Function>
Function Find(void* library, const char* name) {
  return reinterpret_cast<Function>(dlsym(library, name));
}

void* IfLoaded([[maybe_unused]] const char* name) {
#if defined(__x86_64__)
  return dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
#else
  return nullptr;
#endif
}

struct OneDnn {
  Gemm float_gemm = nullptr, bfloat_gemm = nullptr;
  std::vector<OpenMp> runtimes;

  OneDnn() {
    void* library = IfLoaded("libdnnl.so.3");
    if (library == nullptr) return;
    float_gemm = Find<Gemm>(library, "dnnl_sgemm");
    const int isa = Find<int (*)()>(library, "dnnl_get_effective_cpu_isa")();
    if ((isa & kNativeBFloat16) == kNativeBFloat16) {
      bfloat_gemm = Find<Gemm>(library, "dnnl_gemm_bf16bf16f32");
    }
    // Its OpenMP calls bind to a global runtime such as PyTorch's, or to the Intel one that Paddle
    // links, or to the GNU one that it links itself. The order of imports decides which.
    for (void* scope : {dlopen(nullptr, RTLD_LAZY), IfLoaded("libiomp5.so"), library}) {
      if (scope == nullptr) continue;
      const OpenMp runtime{Find<int (*)()>(scope, "omp_get_max_threads"),
                           Find<void (*)(int)>(scope, "omp_set_num_threads")};
      if (runtime.get_threads != nullptr) runtimes.push_back(runtime);
    }
  }
};

const OneDnn& TheOneDnn() {
  static const OneDnn& one_dnn = *new OneDnn;  // workers may outlive static destructors
  return one_dnn;
}

}  // namespace

bool HasMatmulLibrary(DType dtype) {
  return dtype != DType::kFloat64 && (CurrentIsa() == Isa::kAvx512 || CurrentIsa() == Isa::kAvx2) &&
         TheOneDnn().float_gemm != nullptr;
}

DType LibraryFactorDType(DType dtype) {
  const bool native = dtype == DType::kBFloat16 && CurrentIsa() == Isa::kAvx512 &&
                      TheOneDnn().bfloat_gemm != nullptr;
  return native ? DType::kBFloat16 : DType::kFloat32;
}

void StartMatmulLibrary() {
  constexpr int64_t kSize = 64;
  const std::vector<float> zeros(kSize * kSize);
  std::vector<float> sums(kSize * kSize);
  const Factor factor{{zeros.data(), kSize}};
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    if (!HasMatmulLibrary(dtype)) return;
    MatmulLibrary(dtype).Multiply(kSize, kSize, kSize, factor, factor, false, sums.data());
  }
}

MatmulLibrary::MatmulLibrary(DType dtype) {
  if (!HasMatmulLibrary(dtype)) throw std::logic_error("this product needs oneDNN");
  const OneDnn& one_dnn = TheOneDnn();
  factor_dtype_ = LibraryFactorDType(dtype);
  for (size_t i = 0; i < one_dnn.runtimes.size(); ++i) {
    saved_threads_[i] = one_dnn.runtimes[i].get_threads();
    one_dnn.runtimes[i].set_threads(1);  // for this thread alone
  }
}

MatmulLibrary::~MatmulLibrary() {
  // Backwards, as a runtime may be listed twice.
  const std::vector<OpenMp>& runtimes = TheOneDnn().runtimes;
  for (size_t i = runtimes.size(); i-- > 0;) runtimes[i].set_threads(saved_threads_[i]);
}

void MatmulLibrary::Multiply(int64_t rows, int64_t columns, int64_t depth, Factor a, Factor b,
                             bool add, float* sums) const {
  const OneDnn& one_dnn = TheOneDnn();
  const Gemm gemm = factor_dtype_ == DType::kBFloat16 ? one_dnn.bfloat_gemm : one_dnn.float_gemm;
  const int status =
      gemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', rows, columns, depth, 1, a.view.data,
           a.view.stride, b.view.data, b.view.stride, add ? 1 : 0, sums, columns);
  if (status == kOutOfMemory) throw std::bad_alloc();
  if (status != kSuccess) {
    throw std::runtime_error("oneDNN's matmul failed with status " + std::to_string(status));
  }
}

}  // namespace moe_ext::cpu
