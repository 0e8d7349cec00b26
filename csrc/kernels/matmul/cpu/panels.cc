#include "csrc/kernels/matmul/cpu/panels.h"

#include <utility>

#include "csrc/kernels/common/cpu/multiply_add.h"

namespace moe_ext::cpu {
namespace {

constexpr int64_t kSide = kSpanAlignment;

struct alignas(64) Panel {
  float at[kSide][kSide];
};

// sums [rows, columns] = x [rows, depth] @ panel, on top of `sums` with `add`.
struct PanelProduct {
  const float* x;
  const Panel* panel;
  float* sums;
  int64_t rows, depth, columns;
  bool add;
  int64_t lines_to_fetch;
};

}  // namespace
}  // namespace moe_ext::cpu

#define MOE_LOOPS "csrc/kernels/matmul/cpu/panel_loops.inc.h"
#include "csrc/kernels/common/cpu/each_isa.inc.h"

namespace moe_ext::cpu {
namespace {

// The panels that lie side by side in the first rows of a part, as memory.
struct Band {
  Band(const Weights& weight, int64_t expert, Rectangle part) : stride(weight.row_bytes()) {
    const int64_t per_row = weight.packed() ? weight.code.per_word() : 1;
    const int64_t element_bytes = stride / weight.width;
    first = reinterpret_cast<uintptr_t>(weight.Matrix(expert)) +
            part.rows.begin / per_row * stride + part.columns.begin * element_bytes;
    row_bytes = first % 64 + part.columns.size() * element_bytes;
    first -= first % 64;
    lines = std::min(kSide, part.rows.size()) / per_row * CeilDiv(row_bytes, 64);
  }

  int64_t stride, row_bytes, lines;
  uintptr_t first;
};

}  // namespace

void MultiplyByPanels(const Weights& x, const Weights& weight, const Tile& tile, const Tile* next,
                      float* scratch, float* sums) {
  const bool transposed = weight.transposed;
  // Lanes past an edge are multiplied too, and a subnormal left there would be slow.
  Panel expanded = {}, turned = {};
  for (int64_t first = 0; first < x.width; first += kPanelSpan) {
    const Span depth = Span{0, x.width}.From(first, kPanelSpan);
    ExpandPart(x, 0, {tile.rows, depth}, DType::kFloat32, scratch, kPanelStride);
    const Rectangle part = StoredPart(weight, depth, tile.columns);
    const Tile& later = depth.end < x.width || next == nullptr ? tile : *next;
    const Span later_depth = Span{0, x.width}.From(depth.end % x.width, kPanelSpan);
    for (int64_t row = part.rows.begin; row < part.rows.end; row += kSide) {
      const Band ahead =
          row + kSide < part.rows.end
              ? Band(weight, tile.expert, {{row + kSide, part.rows.end}, part.columns})
              : Band(weight, later.expert, StoredPart(weight, later_depth, later.columns));
      Prefetcher prefetcher(ahead.first, ahead.row_bytes, ahead.stride);
      const int64_t lines = CeilDiv(ahead.lines, CeilDiv(part.columns.size(), kSide));

      for (int64_t column = part.columns.begin; column < part.columns.end; column += kSide) {
        const Rectangle square{part.rows.From(row, kSide), part.columns.From(column, kSide)};
        ExpandPart(weight, tile.expert, square, DType::kFloat32, expanded.at, kSide);
        const Span inner = transposed ? square.columns : square.rows;
        const Span across = transposed ? square.rows : square.columns;
        const PanelProduct product{scratch + (inner.begin - first),
                                   transposed ? &turned : &expanded,
                                   sums + (across.begin - tile.columns.begin),
                                   tile.rows.size(),
                                   inner.size(),
                                   across.size(),
                                   inner.begin > 0,
                                   lines};
        MOE_WITH_CURRENT_ISA(if (transposed) isa::Transpose(expanded, square, turned);
                             isa::MultiplyPanel(product, prefetcher));
      }
    }
  }
}

}  // namespace moe_ext::cpu
