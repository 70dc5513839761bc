#pragma once

#include "gpu/common/rowwise.h"
#include "gpu/jit/launcher.h"

namespace foveal::gpu {

inline constexpr Helper kRowwise{"rowwise", "gpu/common/rowwise.cu"};

// Blocks on each SM.
constexpr int kOneWave = 8;
constexpr int kFullGrid = 1 << 24;  ///< For a launch that the planner is expected to take.

/// With at most `blocks_per_sm`, unless that is 0. A launch that the planner may turn down gets one
/// wave of blocks, so that it can end at once.
void launch_rowwise(const Launcher& launcher, const char* kernel, const auto& params,
                    int blocks_per_sm = 0, bool wants_l1 = false) {
  i64 blocks = ceil_div<i64>(params.threads.count, kRowwiseThreads);
  if (blocks_per_sm == 0 && params.threads.choice.chosen != nullptr) blocks_per_sm = kOneWave;
  if (blocks_per_sm > 0) blocks = lesser<i64>(blocks, i64{blocks_per_sm} * launcher.gpu().sms);
  launcher.launch(kRowwise, kernel,
                  {.blocks = blocks, .threads = kRowwiseThreads, .wants_l1 = wants_l1}, &params);
}

}  // namespace foveal::gpu
