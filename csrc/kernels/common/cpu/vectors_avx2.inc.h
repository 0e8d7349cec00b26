// The avx2 vectors of each_isa.inc.h.

using Floats = float __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

inline Floats LoadHalves(const char* p) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
}

inline __m128i RoundToHalves(Floats v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

inline Words LoadBytes(const uint8_t* p) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
}

template <class V>
inline void Stream(char* p, V v) {
  if constexpr (sizeof(V) == 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(p), reinterpret_cast<__m256i>(v));
  } else {
    _mm_stream_si128(reinterpret_cast<__m128i*>(p), v);
  }
}

inline void Fence() { _mm_sfence(); }
