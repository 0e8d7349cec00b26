// The portable vectors of each_isa.inc.h.
// No intrinsics: the compiler maps them to whatever the baseline target has.

using Floats = float __attribute__((vector_size(16)));
using Doubles = double __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

struct Halves {
  Float16 h[4];
};

inline Floats LoadHalves(const char* p) {
  Halves in;
  memcpy(&in, p, sizeof(in));
  return Floats{ToFloat(in.h[0]), ToFloat(in.h[1]), ToFloat(in.h[2]), ToFloat(in.h[3])};
}

inline Halves RoundToHalves(Floats v) {
  return {{ToFloat16(v[0]), ToFloat16(v[1]), ToFloat16(v[2]), ToFloat16(v[3])}};
}

inline Words LoadBytes(const uint8_t* p) { return Words{p[0], p[1], p[2], p[3]}; }

template <class V>
inline void Stream(char* p, V v) {
  memcpy(p, &v, sizeof(v));
}

inline void Fence() {}
