#include "csrc/kernels/routing/gpu/ranking.cuh"

namespace moe_ext {
namespace gpu {
namespace {

template <class T>
MOE_DEVICE void LoadAs(const void* data, int64_t first, int64_t end, float* out) {
  T loaded[kScoresPerLane] = {};
#pragma unroll
  for (int i = 0; i < kScoresPerLane; ++i) {
    if (first + i * kWarp < end) loaded[i] = static_cast<const T*>(data)[first + i * kWarp];
  }
#pragma unroll
  for (int i = 0; i < kScoresPerLane; ++i) out[i] = static_cast<float>(Widen(loaded[i]));
}

// The dtype is chosen outside the loop, so that all loads are in flight together.
MOE_DEVICE void LoadFloats(Array array, int64_t first, int64_t end, float* out) {
  if (array.dtype == DType::kFloat32) return LoadAs<float>(array.data, first, end, out);
  if (array.dtype == DType::kBFloat16) return LoadAs<BFloat16>(array.data, first, end, out);
  if (array.dtype == DType::kFloat16) return LoadAs<Float16>(array.data, first, end, out);
  if (array.dtype == DType::kFloat64) return LoadAs<double>(array.data, first, end, out);
  FailOnDType();
}

MOE_KERNEL TopKKernel(TopKParams p) {
  for (int64_t token = FirstWarp(); token < p.tokens; token += Warps()) {
    const auto load = [&](int64_t first, int32_t* merits) {
      const int64_t start = token * p.experts;
      float scores[kScoresPerLane], bias[kScoresPerLane] = {};
      LoadFloats(p.scores, start + first, start + p.experts, scores);
      if (p.bias.data) LoadFloats(p.bias, first, p.experts, bias);
#pragma unroll
      for (int i = 0; i < kScoresPerLane; ++i) merits[i] = Merit(scores[i], bias[i]);
    };
    ForEachBest(p.experts, p.k, load,
                [&](int64_t j, int64_t key) { StoreChoice(p, token, j, key); });
  }
}

}  // namespace
}  // namespace gpu

void TopK(const GpuContext& context, const TopKParams& p) {
  if (p.k > 0) gpu::Launch(context, p.tokens, gpu::TopKKernel, p);
}

}  // namespace moe_ext
