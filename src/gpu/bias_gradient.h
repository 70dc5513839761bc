// The launches that make dbias.
#pragma once

#include "core/call.h"
#include "gpu/kernels/pass.h"
#include "gpu/stream.h"
#include "gpu/workspace.h"

namespace foveal::gpu {

/// Also has `plan` write what only this gradient reads.
BiasPlan reserve_bias_gradient(const Call& call, PlanParams& plan, Workspace& workspace);

/// After the plan and the row statistics. `params` holds the rest of the backward's buffers.
void launch_bias_gradient(const Stream& stream, const Call& call, const PlanParams& plan,
                          BiasPlan bias_plan, const BackwardBuffers& buffers, PassParams& params);

}  // namespace foveal::gpu
