// exp(x) for x <= 0, on the vector types of each_isa.inc.h, after multiply_add.h.

// 2^n * e^r with |r| <= ln(2) / 2, where seven terms of the series reach float32's precision.
// Gives 0 where the result would be subnormal.
MOE_INLINE Floats ExpOfNegative(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with this holds an integer in its low bits
  constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 0x1.0bfbe8p-15f;  // n * kLn2High is exact
  const Floats shifted = x * 0x1.715476p0f + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  Floats series = 1.0f / 5040 - Floats{};
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = MultiplyAdd(series, r, term - Floats{});
  }
  const Words power = (reinterpret_cast<Words>(shifted) + 127) << 23;
  return x < -87.0f ? Floats{} : series * reinterpret_cast<Floats>(power);
}

MOE_INLINE Doubles ExpOfNegative(Doubles x) {
  for (size_t lane = 0; lane < sizeof(x) / sizeof(double); ++lane) x[lane] = std::exp(x[lane]);
  return x;
}
