// Dense products by oneDNN, which Paddle's x86 wheels ship and load. Nothing is linked, and the
// library is used only if the process already has it.
#pragma once

#include "csrc/kernels/matmul/cpu/spans.h"

namespace moe_ext::cpu {

// False without oneDNN, for float64, and unless the instruction set is avx2 or avx512.
bool HasMatmulLibrary(DType dtype);

// What the library multiplies `dtype` as: bfloat16 on a processor that has it, and else float32.
DType LibraryFactorDType(DType dtype);

// oneDNN generates its code, and starts OpenMP, in its first product. If memory is short just then,
// it hangs or stays broken, so this makes a first product early. Call it once Paddle is loaded.
void StartMatmulLibrary();

struct Factor {
  MatrixView view;
  bool transposed = false;
};

// While one lives, the library keeps to the calling thread. So it opens no OpenMP region, after
// which a forked child would hang, and its sums do not depend on a thread count.
class MatmulLibrary {
 public:
  // Throws std::logic_error unless HasMatmulLibrary(dtype).
  explicit MatmulLibrary(DType dtype);
  MatmulLibrary(const MatmulLibrary&) = delete;
  ~MatmulLibrary();

  DType factor_dtype() const { return factor_dtype_; }

  // sums [rows, columns] = a [rows, depth] @ b [depth, columns], on top of `sums` with `add`.
  void Multiply(int64_t rows, int64_t columns, int64_t depth, Factor a, Factor b, bool add,
                float* sums) const;

  static constexpr int kOpenMpRuntimes = 3;

 private:
  DType factor_dtype_;
  int saved_threads_[kOpenMpRuntimes];
};

}  // namespace moe_ext::cpu
