// Rounds one group of a strip of columns, on the vector types of each_isa.inc.h.

#include "csrc/kernels/common/cpu/vector_pair.inc.h"

MOE_INLINE Floats Smaller(Floats a, Floats b) { return a < b ? a : b; }
MOE_INLINE Floats Larger(Floats a, Floats b) { return a > b ? a : b; }

template <class V, class Element>
MOE_INLINE V VectorAt(const Element* p) {
  return LoadVector<V>(reinterpret_cast<const char*>(p));
}

template <class T>
void RoundStrip(const RoundToLevelsParams& params, int64_t group, int64_t left) {
  using P = Pair<T>;
  constexpr int kLanes = P::kLanes;
  const HostMatrix weight = params.weight;
  const int width = static_cast<int>(std::min<int64_t>(kStrip, weight.columns - left));
  const int bits = params.bits, per_word = 32 / bits;
  const int64_t group_size = weight.rows / params.scales.rows, top = group * group_size;
  const int64_t bottom = top + group_size;

  // `poison` is 0 while all values are finite, and NaN from then on.
  Floats low[kStrip / kLanes] = {}, high[kStrip / kLanes] = {}, poison[kStrip / kLanes] = {};
  for (int64_t row = top; row < bottom; ++row) {
    for (int at = 0; at < width; at += P::kWidth) {
      const auto* source = reinterpret_cast<const T*>(weight.At(row, left + at));
      const P values = P::LoadSome(source, width - at).InElementOrder();
      MOE_UNROLL for (int i = 0; i < 2; ++i) {
        const int slot = at / kLanes + i;
        low[slot] = Smaller(values.v[i], low[slot]);
        high[slot] = Larger(values.v[i], high[slot]);
        poison[slot] += values.v[i] * 0.0f;
      }
    }
  }

  Levels levels;
  for (int column = 0; column < CeilDiv(width, P::kWidth) * P::kWidth; ++column) {
    const int slot = column / kLanes, lane = column % kLanes;
    const bool finite = poison[slot][lane] == 0;
    const float scale = finite ? levels.Choose(column, low[slot][lane], high[slot][lane], bits)
                               : levels.Choose(column, 0, 0, bits) + NAN;
    if (column >= width) continue;
    memcpy(params.scales.At(group, left + column), &scale, sizeof(scale));
    *params.zero_points.At(group, left + column) = static_cast<char>(levels.zero_point[column]);
  }

  constexpr float kRounder = 0x1.8p23f;  // a sum with this holds an integer in its low bits
  for (int64_t row = top; row < bottom; row += per_word) {
    for (int at = 0; at < width; at += P::kWidth) {
      Words words[2] = {};
      for (int position = 0; position < per_word; ++position) {
        const auto* source = reinterpret_cast<const T*>(weight.At(row + position, left + at));
        const P values = P::LoadSome(source, width - at).InElementOrder();
        MOE_UNROLL for (int i = 0; i < 2; ++i) {
          const int column = at + i * kLanes;
          Floats steps = values.v[i] / VectorAt<Floats>(levels.step + column);
          steps = Larger(steps, VectorAt<Floats>(levels.lowest + column));
          steps = Smaller(steps, VectorAt<Floats>(levels.highest + column));
          const Words codes = reinterpret_cast<Words>(steps + kRounder) +
                              VectorAt<Words>(levels.zero_point + column);
          words[i] |= (codes & 0xff) << (position * bits);
        }
      }
      const size_t bytes = std::min(P::kWidth, width - at) * sizeof(uint32_t);
      memcpy(params.words.At(row / per_word, left + at), words, bytes);
    }
  }
}

inline RoundStripLoop RoundStripOf(DType dtype) {
  if (dtype == DType::kFloat16) return RoundStrip<Float16>;
  if (dtype == DType::kBFloat16) return RoundStrip<BFloat16>;
  if (dtype == DType::kFloat32) return RoundStrip<float>;
  FailOnDType();
}
