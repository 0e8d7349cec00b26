// The loops of the current instruction set over float matrices.
#pragma once

#include "csrc/kernels/matmul/cpu/spans.h"

namespace moe_ext::cpu {

// For one dtype T. "Wide" is Accumulator<T>, as x and sums are. Sizes count elements.
struct MatmulLoops {
  // sums [rows, Padded(columns)] = x [rows, inner] @ matrix, with an edge as RaggedEdge says.
  // Reads the matrix once, as it lies, and adds in the order of `inner`.
  void (*stream)(const void* x, int64_t rows, int64_t inner, MatrixView matrix, int64_t columns,
                 void* sums);
  // sums [rows, lines] = x [rows, width] @ transpose(matrix [lines, width]).
  void (*dots)(const void* x, int64_t rows, int64_t width, MatrixView matrix, int64_t lines,
               void* sums);
  // sums [Padded(columns)] = the sum of the rows.
  void (*add_up_rows)(MatrixView matrix, int64_t rows, int64_t columns, void* sums);
  // Where `stride` leaves room, it also fills each row up to Padded(columns), or part of the way.
  void (*widen)(MatrixView matrix, int64_t rows, int64_t columns, void* wide, int64_t stride);
  // out = wide + bias, rounded. `bias` is a row of T, or null. With `streaming` the stores go past
  // the cache; the rows of `out` must then start on cache lines.
  void (*narrow)(MatrixView wide, const void* bias, int64_t rows, int64_t columns, bool streaming,
                 void* out, int64_t stride);
  // Makes this thread's streaming stores visible to the others.
  void (*fence)();
};

MatmulLoops CurrentMatmulLoops(DType dtype);

}  // namespace moe_ext::cpu
