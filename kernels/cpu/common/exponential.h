// An exponential that the compiler can vectorise in line. libm's expf is a call, even where it has a vector form.
#pragma once

#include <cstdint>
#include <cstring>

namespace fuselab {

// Returns 1 + exp(t).
// exp(t) = 2^n exp(r) with |r| <= ln(2) / 2, where seven terms of the series reach fp32's precision.
inline float one_plus_exp(float t) {
  constexpr float kRounder = 0x1.8p23f;         // adding it leaves the nearest integer in the low bits
  t = t < -80.f ? -80.f : t > 89.f ? 89.f : t;  // beyond these the result is 1 or infinite
  const float shifted = t * 1.44269504f + kRounder, n = shifted - kRounder;
  const float r = t - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first exact in 9 bits
  // 2^128 is no float, so the series is doubled and the power halved.
  const float series = 2 + r * (2 + r * (1 + r * (1.f / 3 + r * (1.f / 12 + r * (1.f / 60 + r * (1.f / 360))))));
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 126) << 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  return 1.f + series * power;
}

}  // namespace fuselab
