// Copies a stack of matrices with any strides into dense ones. It is free of CUDA's headers, for the binding.
#pragma once

#include <cstdint>

namespace fuselab {

// One of a stack's three dimensions: the matrices, their rows or their columns.
struct Axis {
  int64_t size, from_stride, to_stride;
};

// The columns' `to_stride` must be 1.
void dense_copy(const float* from, float* to, Axis matrices, Axis rows, Axis columns, void* stream);

}  // namespace fuselab
