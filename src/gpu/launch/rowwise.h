#pragma once

#include "gpu/common/rowwise.h"
#include "gpu/jit/launcher.h"

namespace foveal::gpu {

inline constexpr Helper kRowwise{"rowwise", "gpu/common/rowwise.cu"};

/// A launch that the planner may turn down gets one wave of blocks, so that it can end at once.
void launch_rowwise(const Launcher& launcher, const char* kernel, const auto& params,
                    bool one_wave = false) {
  i64 blocks = ceil_div<i64>(params.threads.count, kRowwiseThreads);
  if (one_wave || params.threads.choice.chosen != nullptr)
    blocks = lesser<i64>(blocks, 8 * launcher.gpu().sms);
  launcher.launch(kRowwise, kernel, {blocks, kRowwiseThreads}, &params);
}

}  // namespace foveal::gpu
