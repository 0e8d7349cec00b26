#include "csrc/ops/device.h"

#include <atomic>
#include <cstring>

#include "csrc/ops/gpu_stream.h"
#include "csrc/ops/huge_pages.h"
#include "paddle/phi/api/include/api.h"

#ifdef MOE_WITH_CUDA
#include <cuda_runtime.h>
#endif

namespace moe_ext {
namespace {

std::atomic<bool> check_indices{false};

#ifdef MOE_WITH_CUDA
constexpr bool kHasCuda = true;

void CheckCuda(cudaError_t error) {
  if (error != cudaSuccess) RaiseRuntimeError(cudaGetErrorString(error));
}
#else
constexpr bool kHasCuda = false;
#endif

bool HasPlace([[maybe_unused]] const Tensor& empty_tensor) {
#if MOE_PADDLE_MAJOR >= 3
  return empty_tensor.has_allocation();
#else
  return true;
#endif
}

// Empty inputs decide only when there is no other.
const Device::Input* FindPlacedInput(std::initializer_list<Device::Input> inputs) {
  const Device::Input *placed = nullptr, *empty = nullptr;
  for (const Device::Input& input : inputs) {
    const auto& [name, tensor] = input;
    if (!IsPresent(tensor)) continue;
    if (!tensor.is_dense_tensor()) RaiseValueError(name + std::string(" must be a dense tensor"));
    if (tensor.numel() == 0) {
      if (!empty && HasPlace(tensor)) empty = &input;
    } else if (!tensor.initialized()) {
      RaiseValueError(name + std::string(" holds no data"));
    } else if (placed == nullptr) {
      placed = &input;
    } else if (tensor.place() != placed->tensor.place()) {
      RaiseValueError(name + (" must be on " + placed->tensor.place().DebugString()) + ", like " +
                      placed->name + ", but is on " + tensor.place().DebugString());
    }
  }
  return placed ? placed : empty;
}

int64_t Bytes(const MetaTensor& meta) {
  int64_t bytes = phi::SizeOf(DTypeNamed(meta.dtype));
  for (int64_t size : meta.shape) bytes = Product(bytes, size);
  return bytes;
}

}  // namespace

void SetCheckIndices(bool enabled) { check_indices = enabled; }

bool GetCheckIndices() { return check_indices; }

Device::Device(std::initializer_list<Input> inputs) {
  const Input* placed = FindPlacedInput(inputs);
  place_ = placed ? placed->tensor.place() : phi::CPUPlace();
  if (place_.GetType() != phi::AllocationType::CPU && !(kHasCuda && on_gpu())) {
    RaiseValueError(placed->name + std::string(" must be on the CPU") +
                    (kHasCuda ? " or a CUDA GPU" : "") + ", but is on " + place_.DebugString());
  }
#ifdef MOE_WITH_CUDA
  if (on_gpu()) {
    CheckCuda(cudaGetDevice(&previous_gpu_));
    CheckCuda(cudaSetDevice(place_.GetDeviceId()));
    gpu_.stream = CurrentStream(placed->tensor);
    gpu_.allocate = [this](size_t bytes) {
      return RawData(scratch_.emplace_back(Empty(MetaTensor{{CeilDiv(bytes, 8)}, "int64"})));
    };
  }
#endif
}

Device::~Device() {
#ifdef MOE_WITH_CUDA
  if (on_gpu()) cudaSetDevice(previous_gpu_);
#endif
}

Tensor Device::Empty(const MetaTensor& meta) const {
  const phi::DataType dtype = DTypeNamed(meta.dtype);
  const int64_t bytes = Bytes(meta);
  const bool on_huge_pages = !on_gpu() && bytes >= 2 * kHugePageBytes;
  if (bytes > 0 && !on_huge_pages) return paddle::experimental::empty(meta.shape, dtype, place_);

  // Only Paddle may construct a DenseTensor, whose size depends on Paddle's own build flags. An
  // empty output keeps the one element, because Paddle 2.6 rejects one without an allocation.
  Tensor tensor = paddle::experimental::empty({1}, dtype, place_);
  auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
  dense.Resize(phi::make_ddim(meta.shape));
  if (on_huge_pages) {
    HugePageAllocator allocator;
    dense.AllocateFrom(&allocator, dtype);
  }
  return tensor;
}

Tensor Device::Zeros(const MetaTensor& meta) const {
  Tensor tensor = Empty(meta);
  if (tensor.numel() == 0) return tensor;
#ifdef MOE_WITH_CUDA
  if (on_gpu()) CheckCuda(cudaMemsetAsync(RawData(tensor), 0, Bytes(meta), gpu_.stream));
#endif
  if (!on_gpu()) std::memset(RawData(tensor), 0, Bytes(meta));
  return tensor;
}

Tensor Device::OnHost(const Tensor& tensor) const {
  if (!on_gpu() || RawData(tensor) == nullptr) return tensor;
#ifdef MOE_WITH_CUDA
  CheckCuda(cudaStreamSynchronize(gpu_.stream));
#endif
  return tensor.copy_to(phi::CPUPlace(), /*blocking=*/true);
}

}  // namespace moe_ext
