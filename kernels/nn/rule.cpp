// The dispatch heuristic as a library of its own, for fuselab/nn/rule.py. It builds in a second.
#include "nn/rule.h"

using namespace fuselab::nn;

extern "C" Objection objection_to_product(const Product* p, Kernels kernels, int threads, bool always) {
  const Objection found = obstacle(*p, kernels);
  return found || always ? found : objection(*p, kernels, threads);
}

extern "C" Objection objection_to_attention(const Attention* a, Kernels kernels, bool always) {
  const Objection found = obstacle(*a, kernels);
  return found || always ? found : objection(*a);
}

// The verdict on a processor with AVX-512 that need not be this one.
extern "C" Objection objection_to_product_on_cpu(const Product* p, int threads, bool is_amd) {
  return objection_on_cpu(*p, threads, is_amd);
}
