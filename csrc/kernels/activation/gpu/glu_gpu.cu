#include "csrc/kernels/activation/glu_kernel.h"
#include "csrc/kernels/common/gpu/pack.cuh"

namespace moe_ext {
namespace gpu {
namespace {

MOE_DEVICE float ExpOfNegative(float x) { return expf(x); }
MOE_DEVICE double ExpOfNegative(double x) { return exp(x); }
MOE_DEVICE double Erfc(double x) { return erfc(x); }
MOE_DEVICE float MultiplyAdd(float a, float b, float c) { return fmaf(a, b, c); }

#define MOE_INLINE MOE_DEVICE
#include "csrc/kernels/activation/glu.inc.h"

// The two packs of x that hold the gate and up for pack `at` of a row of y.
template <class P>
struct GateAndUp {
  const Glu& glu;
  int64_t first, second;
  typename P::Elements packs[2];

  MOE_DEVICE GateAndUp(const GluInput& in, int64_t row, int64_t at) : glu(in.glu) {
    const int64_t per_half = in.width / P::kSize;
    first = 2 * row * per_half + (glu.interleaved ? 2 * at : at);
    second = first + (glu.interleaved ? 1 : per_half);
    packs[0] = P::Unpack(P::Load(in.x, first));
    packs[1] = P::Unpack(P::Load(in.x, second));
  }

  MOE_DEVICE Gated<typename P::Scalar> Apply(int i) const {
    return ApplyGlu<typename P::Scalar>(glu, Part(0, i), Part(1, i));
  }

  MOE_DEVICE void Store(void* dx, const PackSum<P> (&parts)[2]) const {
    PackSum<P> out[2];
#pragma unroll
    for (int j = 0; j < 2 * P::kSize; ++j) {
      const auto zipped = parts[j % 2].at[j / 2], halved = parts[j / P::kSize].at[j % P::kSize];
      out[j / P::kSize].at[j % P::kSize] = glu.interleaved ? zipped : halved;
    }
    out[0].Store(dx, first);
    out[1].Store(dx, second);
  }

 private:
  // It chooses between values, as an index that is not constant would put the packs in memory.
  MOE_DEVICE typename P::Scalar Part(int part, int i) const {
    const int j = 2 * i + part;
    const auto zipped = Widen(packs[j / P::kSize].at[j % P::kSize]);
    const auto halved = Widen(packs[part].at[i]);
    return glu.interleaved ? zipped : halved;
  }
};

// A warp takes 32 packs of one row, so that a few rows still fill the device.
template <class P>
MOE_KERNEL GluTiles(GluParams params, int64_t tiles_per_row) {
  const GluInput& in = params.in;
  const int64_t packs = in.width / P::kSize;
  for (int64_t tile = FirstWarp(); tile < in.rows * tiles_per_row; tile += Warps()) {
    const int64_t row = tile / tiles_per_row, at = tile % tiles_per_row * kWarp + Lane();
    if (at >= packs) continue;
    const GateAndUp<P> x(in, row, at);
    const auto weight = static_cast<typename P::Scalar>(RowWeight(in, row));
    PackSum<P> y;
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) y.at[i] = x.Apply(i).value * weight;
    y.Store(params.y, row * packs + at);
  }
}

// A warp takes a whole row, whose weight's gradient is a sum over it.
template <class P>
MOE_KERNEL GluGradRows(GluGradParams params) {
  using Scalar = typename P::Scalar;
  const GluInput& in = params.in;
  const int64_t packs = in.width / P::kSize;
  for (int64_t row = FirstWarp(); row < in.rows; row += Warps()) {
    const auto weight = static_cast<Scalar>(RowWeight(in, row));
    Scalar dot = 0;
    for (int64_t at = Lane(); at < packs; at += kWarp) {
      const GateAndUp<P> x(in, row, at);
      const auto dy = P::Unpack(P::Load(params.dy, row * packs + at));
      PackSum<P> grads[2];
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) {
        const Gated<Scalar> gated = x.Apply(i);
        const Scalar incoming = Widen(dy.at[i]);
        grads[0].at[i] = gated.by_gate * (incoming * weight);
        grads[1].at[i] = gated.by_up * (incoming * weight);
        dot += gated.value * incoming;
      }
      if (params.dx != nullptr) x.Store(params.dx, grads);
    }
    if (params.dweight == nullptr) continue;
    for (int half = kWarp / 2; half > 0; half /= 2) dot += __shfl_xor_sync(kAllLanes, dot, half);
    if (Lane() == 0) StoreFloat(params.dweight, in.weight_dtype, row, dot);
  }
}

}  // namespace
}  // namespace gpu

void GatedActivation(const GpuContext& context, const GluParams& params) {
  const GluInput& in = params.in;
  gpu::VisitPack(in.dtype, in.width, {in.x, params.y}, [&](auto pack) {
    using P = decltype(pack);
    const int64_t tiles_per_row = CeilDiv(in.width / P::kSize, gpu::kWarp);
    gpu::Launch(context, in.rows * tiles_per_row, gpu::GluTiles<P>, params, tiles_per_row);
  });
}

void GatedActivationGrad(const GpuContext& context, const GluGradParams& params) {
  const GluInput& in = params.in;
  gpu::VisitPack(in.dtype, in.width, {in.x, params.dy, params.dx}, [&](auto pack) {
    gpu::Launch(context, in.rows, gpu::GluGradRows<decltype(pack)>, params);
  });
}

}  // namespace moe_ext
