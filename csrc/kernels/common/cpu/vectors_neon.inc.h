// The neon vectors of each_isa.inc.h.

using Floats = float __attribute__((vector_size(16)));
using Doubles = double __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

inline Floats LoadHalves(const char* p) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const uint8_t*>(p))));
}

inline float16x4_t RoundToHalves(Floats v) { return vcvt_f16_f32(v); }

inline Words LoadBytes(const uint8_t* p) { return Words{p[0], p[1], p[2], p[3]}; }

// Arm cores notice whole-line writes by themselves.
template <class V>
inline void Stream(char* p, V v) {
  memcpy(p, &v, sizeof(v));
}

inline void Fence() {}
