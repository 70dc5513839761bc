#pragma once

#include "core/call.h"
#include "gpu/kernels/hopper/params.h"
#include "gpu/stream.h"

namespace foveal::gpu {

/// Adds the copy engine's maps to `common`, and launches.
void launch_hopper(const Stream& stream, const Call& call, const hopper::Tiling& tiling,
                   const PassParams& common, const View& out, const View& dout);

}  // namespace foveal::gpu
