// One row of a gated activation and of its gradient, on the vector types of each_isa.inc.h.

#include "csrc/kernels/common/cpu/exp.inc.h"
#include "csrc/kernels/common/cpu/vector_pair.inc.h"

MOE_INLINE Doubles Erfc(Doubles x) {
  for (size_t lane = 0; lane < sizeof(x) / sizeof(double); ++lane) x[lane] = std::erfc(x[lane]);
  return x;
}

#include "csrc/kernels/activation/glu.inc.h"

// Pair<T>::kWidth columns of the gate, from column `at` on, and the same columns of up.
template <class T>
struct GateAndUp {
  using P = Pair<T>;
  P gate, up;

  static MOE_INLINE GateAndUp Load(const T* row, int64_t width, int64_t at, bool interleaved) {
    const int64_t left = width - at;
    if (!interleaved) return {P::LoadSome(row + at, left), P::LoadSome(row + width + at, left)};
    const P first = Unzipped(P::LoadSome(row + 2 * at, 2 * left));
    P second{};
    if (left > P::kLanes) {
      second = Unzipped(P::LoadSome(row + 2 * at + P::kWidth, 2 * left - P::kWidth));
    }
    return {P{{first.v[0], second.v[0]}}.InLoadOrder(), P{{first.v[1], second.v[1]}}.InLoadOrder()};
  }

  MOE_INLINE void Store(T* row, int64_t width, int64_t at, bool interleaved) const {
    const int64_t left = width - at;
    if (!interleaved) {
      gate.StoreSome(row + at, left);
      return up.StoreSome(row + width + at, left);
    }
    const P gates = gate.InElementOrder(), ups = up.InElementOrder();
    Zipped({{gates.v[0], ups.v[0]}}).StoreSome(row + 2 * at, 2 * left);
    if (left <= P::kLanes) return;
    Zipped({{gates.v[1], ups.v[1]}}).StoreSome(row + 2 * at + P::kWidth, 2 * left - P::kWidth);
  }

 private:
  using Indices = decltype(typename P::Vector{} < 0);

  // From the order of Load to the even and the odd elements, and back.
  static MOE_INLINE P Unzipped(P p) {
    if constexpr (P::kSplit) return p;
    Indices even{};
    MOE_UNROLL for (int i = 0; i < P::kLanes; ++i) even[i] = 2 * i;
    return {{__builtin_shuffle(p.v[0], p.v[1], even), __builtin_shuffle(p.v[0], p.v[1], even + 1)}};
  }

  static MOE_INLINE P Zipped(P p) {
    if constexpr (P::kSplit) return p;
    Indices low{};
    MOE_UNROLL for (int i = 0; i < P::kLanes; ++i) low[i] = i / 2 + i % 2 * P::kLanes;
    const Indices high = low + P::kLanes / 2;
    return {{__builtin_shuffle(p.v[0], p.v[1], low), __builtin_shuffle(p.v[0], p.v[1], high)}};
  }
};

template <class T>
void GluRow(const GluParams& params, int64_t row) {
  using P = Pair<T>;
  const Glu glu = params.in.glu;
  const int64_t width = params.in.width;
  const T* x = static_cast<const T*>(params.in.x) + row * 2 * width;
  T* y = static_cast<T*>(params.y) + row * width;
  const auto weight = static_cast<Accumulator<T>>(RowWeight(params.in, row));
  for (int64_t at = 0; at < width; at += P::kWidth) {
    const auto in = GateAndUp<T>::Load(x, width, at, glu.interleaved);
    P out;
    MOE_UNROLL for (int i = 0; i < 2; ++i) {
      out.v[i] = ApplyGlu<Accumulator<T>>(glu, in.gate.v[i], in.up.v[i]).value * weight;
    }
    out.StoreSome(y + at, width - at);
  }
}

template <class T>
void GluGradRow(const GluGradParams& params, int64_t row) {
  using P = Pair<T>;
  const Glu glu = params.in.glu;
  const int64_t width = params.in.width;
  const T* x = static_cast<const T*>(params.in.x) + row * 2 * width;
  const T* dy = static_cast<const T*>(params.dy) + row * width;
  const auto weight = static_cast<Accumulator<T>>(RowWeight(params.in, row));
  P dot{};
  for (int64_t at = 0; at < width; at += P::kWidth) {
    const auto in = GateAndUp<T>::Load(x, width, at, glu.interleaved);
    const P incoming = P::LoadSome(dy + at, width - at);
    GateAndUp<T> grad;
    MOE_UNROLL for (int i = 0; i < 2; ++i) {
      const auto gated = ApplyGlu<Accumulator<T>>(glu, in.gate.v[i], in.up.v[i]);
      grad.gate.v[i] = gated.by_gate * (incoming.v[i] * weight);
      grad.up.v[i] = gated.by_up * (incoming.v[i] * weight);
      dot.v[i] += gated.value * incoming.v[i];
    }
    if (params.dx == nullptr) continue;
    grad.Store(static_cast<T*>(params.dx) + row * 2 * width, width, at, glu.interleaved);
  }
  if (params.dweight != nullptr)
    StoreFloat(params.dweight, params.in.weight_dtype, row, dot.Total());
}

struct GluLoopsOf {
  template <class T>
  GluLoops operator()(T) const {
    return {GluRow<T>, GluGradRow<T>};
  }
};
