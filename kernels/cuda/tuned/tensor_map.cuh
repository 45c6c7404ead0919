// Builds a TMA descriptor (a tensor map) for a matrix.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <optional>
#include <stdexcept>
#include <string>

namespace fuselab::tuned {

constexpr int kRowBytes = 128;  // boxes this wide are swizzled: a row's 16-byte units are xor-ed with its number mod 8

// How a matrix is followed by others of its shape. With a stride of 0 they are all the first.
struct Repeats {
  int64_t count, stride;
  unsigned in_a_box = 1;
};

// A row-major matrix whose rows start on 16-byte boundaries, `pitch` values apart, to be fetched in boxes.
// With `repeats` the map has a third dimension.
template <class T>
CUtensorMap map_of(const T* matrix, uint64_t rows, uint64_t columns, uint64_t pitch, unsigned box_rows,
                   unsigned box_columns, std::optional<Repeats> repeats = {}) {
  static const auto encode = [] {  // looked up through the runtime, so that building needs no driver library
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    if (!function) throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const bool moves = repeats && repeats->stride;
  const cuuint64_t shape[] = {columns, rows, cuuint64_t(moves ? repeats->count : 1)};
  const cuuint64_t pitches[] = {pitch * sizeof(T), (moves ? repeats->stride : pitch) * sizeof(T)};
  const cuuint32_t box[] = {box_columns, box_rows, repeats ? repeats->in_a_box : 1}, strides[] = {1, 1, 1};
  const auto type = sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  const auto swizzle = box_columns * sizeof(T) == kRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const CUresult result = encode(&map, type, repeats ? 3 : 2, const_cast<T*>(matrix), shape, pitches, box, strides,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled returned " + std::to_string(result));
  return map;
}

}  // namespace fuselab::tuned
