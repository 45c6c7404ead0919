// As much of CUDA as the portable kernels use, on a CPU. Blocks run one after another, and their threads are fibers.
// A thread runs until it reaches a barrier, so a barrier that is missing gives a wrong result.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __CUDA_ARCH_LIST__ 800

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;
using std::isfinite;
using std::min;
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline void atomicAdd(unsigned long long* to, int value) { *to += value; }
template <class T>
void __stwb(T* to, T value) {
  *to = value;
}

namespace emulated {

enum class State { kRuns, kWaitsForWarp, kWaitsForBlock, kEnded };

struct Thread {
  ucontext_t context;
  State state;
  char stack[1 << 16];
};

inline ucontext_t scheduler;
inline Thread* current;
inline std::function<void()> kernel_call;

inline void stop(State state) {
  current->state = state;
  swapcontext(&current->context, &scheduler);
}

// Runs each warp up to the block's next barrier. Returns true once all threads have ended.
inline bool run_warps(Thread* threads, unsigned count) {
  for (unsigned first = 0; first < count; first += 32)
    for (bool again = true; again;) {
      again = false;
      for (unsigned i = first; i < min(first + 32, count); ++i) {
        current = threads + i;
        threadIdx = {i % blockDim.x, i / blockDim.x, 0};
        if (current->state <= State::kWaitsForWarp) swapcontext(&scheduler, &current->context);
        again |= current->state == State::kWaitsForWarp;
      }
    }
  bool ended = true;
  for (unsigned i = 0; i < count; ++i)
    if (threads[i].state == State::kWaitsForBlock) threads[i].state = State::kRuns, ended = false;
  return ended;
}

inline void run_grid(dim3 blocks, dim3 shape, std::function<void()> call) {
  const unsigned count = shape.x * shape.y;
  const std::unique_ptr<Thread[]> threads(new Thread[count]);
  gridDim = blocks, blockDim = shape, kernel_call = call;
  for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) {
    for (Thread* thread = threads.get(); thread < threads.get() + count; ++thread) {
      getcontext(&thread->context);
      thread->context.uc_stack = {thread->stack, 0, sizeof(thread->stack)};
      thread->state = State::kRuns;
      makecontext(&thread->context, [] { kernel_call(), stop(State::kEnded); }, 0);
    }
    while (!run_warps(threads.get(), count));
  }
}

// `kernel<<<configuration>>>(arguments)` is rewritten as `Launch(configuration)(arguments)`, after `kernel |`.
struct Launch {
  dim3 blocks, threads;
  Launch(dim3 blocks, dim3 threads, size_t, void*) : blocks(blocks), threads(threads) {}

  template <class... Arguments>
  auto operator()(Arguments... arguments) const {
    return [=, *this](auto kernel) { run_grid(blocks, threads, [=] { kernel(arguments...); }); };
  }
};

template <class... Parameters, class Start>
void operator|(void (*kernel)(Parameters...), Start start) {
  start(kernel);
}

}  // namespace emulated

inline void __syncthreads() { emulated::stop(emulated::State::kWaitsForBlock); }
inline void __syncwarp() { emulated::stop(emulated::State::kWaitsForWarp); }

using cudaStream_t = void*;
enum { cudaLaunchAttributeProgrammaticStreamSerialization };
struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 blocks, threads;
  size_t shared_bytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attributes;
  unsigned count;
};

template <class Kernel, class... Arguments>
void cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Arguments... arguments) {
  emulated::run_grid(config->blocks, config->threads, [=] { kernel(arguments...); });
}
