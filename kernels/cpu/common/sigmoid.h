// A sigmoid that the compiler can vectorise, which libm's expf is not without -ffast-math.
#pragma once

#include "cpu/common/exponential.h"

namespace fuselab {

inline float sigmoid(float z) { return 1.f / one_plus_exp(-z); }

}  // namespace fuselab
