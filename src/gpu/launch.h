#pragma once

#include "core/call.h"
#include "gpu/schedule.h"
#include "gpu/stream.h"

namespace foveal::gpu {

/// Completes `params`, which holds the step's work list and results, and launches the step over the
/// plan. `out` and `dout` are the backward's inputs.
void launch_step(const Stream& stream, const Call& call, const PlanParams& plan, const Step& step,
                 PassParams& params, const View& out = {}, const View& dout = {});

}  // namespace foveal::gpu
