#include <algorithm>
#include <utility>

#include "csrc/kernels/common/cpu/thread_pool.h"
#include "csrc/kernels/packing/packing.h"

namespace moe_ext {
namespace {

// Every target has registers of this size, and wider ones gain nothing on a copy.
constexpr int kVectorBytes = 16;
constexpr int kLineBytes = 64;

template <class T>
struct Square {
  static constexpr int kSide = kVectorBytes / sizeof(T);
  typedef T Row __attribute__((vector_size(kVectorBytes)));

  Row rows[kSide];

  void Load(const HostMatrix& matrix, int64_t row, int64_t column) {
    for (int i = 0; i < kSide; ++i) memcpy(&rows[i], matrix.At(row + i, column), kVectorBytes);
  }

  void Store(const HostMatrix& matrix, int64_t row, int64_t column) const {
    for (int i = 0; i < kSide; ++i) memcpy(matrix.At(row + i, column), &rows[i], kVectorBytes);
  }

  // A perfect shuffle rotates the bits of an element's position by one, so log2(kSide) of them
  // swap its row and its column.
  void Transpose() {
    constexpr auto kLanes = std::make_index_sequence<kSide>{};
#pragma GCC unroll 4
    for (int done = 1; done < kSide; done *= 2) {
      const Square old = *this;
      for (int i = 0; i < kSide / 2; ++i) {
        rows[2 * i] = Interleave<0>(old.rows[i], old.rows[i + kSide / 2], kLanes);
        rows[2 * i + 1] = Interleave<kSide / 2>(old.rows[i], old.rows[i + kSide / 2], kLanes);
      }
    }
  }

  template <int kFrom, size_t... kLane>
  static Row Interleave(Row a, Row b, std::index_sequence<kLane...>) {
    return __builtin_shuffle(a, b, Row{static_cast<T>(kFrom + kLane / 2 + kLane % 2 * kSide)...});
  }
};

// A tile is a cache line wide in the source and in the target. This one starts at [top, left].
template <class T>
void TransposeTile(const HostMatrix source, const HostMatrix target, int64_t top, int64_t left) {
  constexpr int kTile = kLineBytes / sizeof(T), kSide = Square<T>::kSide;
  const int64_t bottom = std::min(top + kTile, source.rows);
  const int64_t right = std::min(left + kTile, source.columns);
  if (bottom - top < kTile || right - left < kTile) {
    for (int64_t column = left; column < right; ++column) {
      for (int64_t row = top; row < bottom; ++row) {
        memcpy(target.At(column, row), source.At(row, column), sizeof(T));
      }
    }
    return;
  }
  for (int64_t column = left; column < right; column += kSide) {
    for (int64_t row = top; row < bottom; row += kSide) {
      Square<T> square;
      square.Load(source, row, column);
      square.Transpose();
      square.Store(target, column, row);
    }
  }
}

template <class T>
void TransposeAs(const HostMatrix& source, const HostMatrix& target) {
  constexpr int kTile = kLineBytes / sizeof(T);
  const int64_t bands = CeilDiv(source.columns, kTile);
  cpu::ParallelFor(bands, 2 * kLineBytes * source.rows, [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      for (int64_t top = 0; top < source.rows; top += kTile) {
        TransposeTile<T>(source, target, top, band * kTile);
      }
    }
  });
}

// Afterwards, nibble j of words[i] is what nibble i of words[j] was.
template <class Word>
inline void TransposeNibbles(Word (&words)[8]) {
  constexpr uint32_t kLowHalves[] = {0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
#pragma GCC unroll 3
  for (int level = 0; level < 3; ++level) {
    const int distance = 1 << level, shift = 4 * distance;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if (i & distance) continue;
      const Word difference = (words[i] >> shift ^ words[i + distance]) & kLowHalves[level];
      words[i] ^= difference << shift;
      words[i + distance] ^= difference;
    }
  }
}

// Row `row` of `words`, from the columns of `qweight` in [first, first + count), at most four.
inline void RepackAwqColumns(const HostMatrix qweight, const HostMatrix words, int64_t row,
                             int64_t first, int64_t count) {
  Square<uint32_t>::Row block[8] = {};
  for (int i = 0; i < 8; ++i) memcpy(&block[i], qweight.At(8 * row + i, first), 4 * count);
  TransposeNibbles(block);
  // AWQ's nibbles hold the columns 0, 2, 4, 6, 1, 3, 5, 7.
  Square<uint32_t> low{{block[0], block[4], block[1], block[5]}};
  Square<uint32_t> high{{block[2], block[6], block[3], block[7]}};
  low.Transpose();
  high.Transpose();
  for (int i = 0; i < count; ++i) {
    memcpy(words.At(row, 8 * (first + i)), &low.rows[i], kVectorBytes);
    memcpy(words.At(row, 8 * (first + i) + 4), &high.rows[i], kVectorBytes);
  }
}

}  // namespace

void Transpose(const HostMatrix& source, const HostMatrix& target) {
  if (source.element_bytes == 1) return TransposeAs<uint8_t>(source, target);
  if (source.element_bytes == 2) return TransposeAs<uint16_t>(source, target);
  if (source.element_bytes == 4) return TransposeAs<uint32_t>(source, target);
  if (source.element_bytes == 8) return TransposeAs<uint64_t>(source, target);
  FailOnDType();
}

void RepackAwq(const HostMatrix& qweight, const HostMatrix& words) {
  cpu::ParallelFor(words.rows, 8 * words.columns, [&](int64_t begin, int64_t end) {
    const int64_t left_over = qweight.columns % 4, whole = qweight.columns - left_over;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t at = 0; at < whole; at += 4) RepackAwqColumns(qweight, words, row, at, 4);
      if (left_over) RepackAwqColumns(qweight, words, row, whole, left_over);
    }
  });
}

}  // namespace moe_ext
