// The avx512 vectors of each_isa.inc.h.

using Floats = float __attribute__((vector_size(64)));
using Doubles = double __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

// The masked forms, because the plain ones trip -Wuninitialized in GCC 12.
inline Floats LoadHalves(const char* p) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}

inline __m256i RoundToHalves(Floats v) {
  return _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
}

inline Words LoadBytes(const uint8_t* p) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(p));
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, bytes));
}

template <class V>
inline void Stream(char* p, V v) {
  if constexpr (sizeof(V) == 64) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(p), reinterpret_cast<__m512i>(v));
  } else {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(p), v);
  }
}

inline void Fence() { _mm_sfence(); }
