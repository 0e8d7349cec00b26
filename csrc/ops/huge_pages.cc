#include "csrc/ops/huge_pages.h"

#include <sys/mman.h>

#include "paddle/phi/api/include/api.h"

namespace moe_ext {
namespace {

// Part of another tensor's memory, which it keeps alive.
struct Window : phi::Allocation {
  Window(Tensor block, void* data, size_t bytes)
      : phi::Allocation(data, bytes, block.place()), block(std::move(block)) {}

  const Tensor block;
};

int64_t RoundUp(int64_t bytes) { return CeilDiv(bytes, kHugePageBytes) * kHugePageBytes; }

}  // namespace

Tensor EmptyOnHugePages(const Shape& shape, phi::DataType dtype, int64_t bytes) {
  // Unaligned ends would stay on small pages, which fault over ten times more slowly.
  const Tensor block = paddle::experimental::empty({RoundUp(bytes) + kHugePageBytes},
                                                   phi::DataType::UINT8, phi::CPUPlace());
  void* data = reinterpret_cast<void*>(RoundUp(reinterpret_cast<intptr_t>(RawData(block))));
  madvise(data, RoundUp(bytes), MADV_HUGEPAGE);  // only advice
  return Tensor(
      std::make_shared<phi::DenseTensor>(std::make_shared<Window>(block, data, bytes),
                                         phi::DenseTensorMeta(dtype, phi::make_ddim(shape))));
}

}  // namespace moe_ext
