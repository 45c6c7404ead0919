// A sigmoid that the compiler can vectorise, which libm's expf is not without -ffast-math.
#pragma once

#include <cstdint>
#include <cstring>

namespace fuselab {

// exp(-z) = 2^n exp(r) with |r| <= ln(2) / 2, where seven terms of the series reach fp32's precision.
inline float sigmoid(float z) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const float t = z > 80.f ? -80.f : z < -80.f ? 80.f : -z;
  const float shifted = t * 1.44269504f + kRounder, n = shifted - kRounder;
  const float r = t - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first exact in 9 bits
  const float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  return 1.f / (1.f + series * power);
}

}  // namespace fuselab
