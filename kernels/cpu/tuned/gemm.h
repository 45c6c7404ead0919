// The tuned CPU GEMM; gemm.cpp has its loops. The epilogue is called once for each tile, so it need not be inlined,
// and a generated one does not compile the GEMM again.
#pragma once

#include "cpu/common/epilogues.h"

namespace fuselab {

struct TunedGemm {
  static constexpr int64_t kTileRows = 48;

  using Callback = std::function<void(const Tile&)>;
  using GateCallback = std::function<void(const Tile&, const Sides<float>&)>;

  // A block is what one thread computes at a stretch. Any `after_block` follows the epilogues of its tiles.
  FUSELAB_EXPORT static void multiply(const Problem& p, const Callback& epilogue, const Callback& after_block = {});

  template <class Epilogue, class... AfterBlock>
  static void run(const Problem& p, const Epilogue& epilogue, const AfterBlock&... after_block) {
    multiply(p, std::cref(epilogue), std::cref(after_block)...);
  }

  FUSELAB_EXPORT static void multiply_gated(const Problem& p, Gate gate, const GateCallback& epilogue);

  template <class Epilogue>
  static void run_gated(const Problem& p, Gate gate, const Epilogue& epilogue) {
    multiply_gated(p, gate, std::cref(epilogue));
  }
};

using TransposedGemm = TunedGemm;  // it reads either layout

}  // namespace fuselab
