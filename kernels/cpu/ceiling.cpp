// Not a model: a measure of the fp32 units. Each value of y gets 1024 * in multiply-adds, and memory is left idle.
#include "cpu/common/panel.h"

namespace fuselab {
namespace {

constexpr int kChains = 12;  // independent, so that none waits for another

const Kernel kernel("ceiling", Model::kLinear, [](const Problem& p) {
  for_each_tile(p, 1, kChains * kLanes, 1024 * p.in, [&](const Tile& tile) {
    const float factor = p.x[0];
    Vector chains[kChains];
    for (int i = 0; i < kChains; ++i) chains[i] = Vector{} + static_cast<float>(i);
    for (int64_t round = 0; round < 1024 * p.in; ++round)
#pragma GCC unroll 12
      for (Vector& chain : chains) chain = chain * factor + 0.5f;
    float values[kChains * kLanes];
    for (int i = 0; i < kChains; ++i) vector_at(values + i * kLanes) = chains[i];
    std::copy_n(values, tile.features, tile.line(p, 0));
  });
});

}  // namespace
}  // namespace fuselab
