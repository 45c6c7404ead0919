// Which operands of a batched product the tuned GEMM reads where they lie. The binding and the dispatcher both ask.
#pragma once

#include <ATen/core/Tensor.h>

namespace fuselab {

enum class Lies { kRowMajor, kTransposed, kOtherwise };

// How each matrix of a [matrices, rows, columns] tensor lies. On a GPU, TMA needs every matrix to start as far off a
// 16-byte boundary as the first, and the lines of a transposed one to start on such boundaries.
inline Lies layout_of_stack(const at::Tensor& stack) {
  const int64_t rows = stack.size(1), columns = stack.size(2);
  if (stack.is_cuda() && stack.size(0) > 1 && stack.stride(0) % 4) return Lies::kOtherwise;
  if ((stack.stride(2) == 1 || columns == 1) && (stack.stride(1) == columns || rows == 1)) return Lies::kRowMajor;
  const bool is_aligned = rows % 4 == 0 && reinterpret_cast<uintptr_t>(stack.const_data_ptr()) % 16 == 0;
  const bool is_transposed = stack.stride(1) == 1 && stack.stride(2) == rows;
  return is_transposed && (stack.is_cpu() || is_aligned) ? Lies::kTransposed : Lies::kOtherwise;
}

}  // namespace fuselab
