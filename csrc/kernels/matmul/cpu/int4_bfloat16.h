// 4-bit weights times bfloat16 rows, on AVX-512's bfloat16 dot product. It needs about half the
// instructions of the float loop, which one core cannot run as fast as memory delivers 4-bit words.
#pragma once

#include "csrc/kernels/matmul/cpu/slab.h"
#include "csrc/kernels/matmul/weights.h"

namespace moe_ext::cpu {

// Null for other codes, for rows of another dtype, and unless the current instruction set has it.
SlabLoop Int4BFloat16Loop(Code code, DType dtype);

}  // namespace moe_ext::cpu
