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

phi::Allocator::AllocationPtr HugePageAllocator::Allocate(size_t bytes) {
  // Unaligned ends would stay on small pages, which fault over ten times more slowly.
  const Tensor block = paddle::experimental::empty({RoundUp(bytes) + kHugePageBytes},
                                                   phi::DataType::UINT8, phi::CPUPlace());
  void* data = reinterpret_cast<void*>(RoundUp(reinterpret_cast<intptr_t>(RawData(block))));
  madvise(data, RoundUp(bytes), MADV_HUGEPAGE);  // only advice
  return {new Window(block, data, bytes), std::default_delete<phi::Allocation>()};
}

}  // namespace moe_ext
