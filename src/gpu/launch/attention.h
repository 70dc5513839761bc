#pragma once

#include "gpu/schedule/schedule.h"

namespace foveal::gpu {

/// Completes `params`, which holds the launch's work list and results, and runs it over the plan.
/// `out` and `dout` are the backward's inputs.
void launch_attention(const Launcher& launcher, const Call& call, const PlanParams& plan,
                      const Launch& launch, PassParams& params, const View& out = {},
                      const View& dout = {});

}  // namespace foveal::gpu
