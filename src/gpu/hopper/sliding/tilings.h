// The tile sizes of the kernels for short windows, and the calls that they serve.
#pragma once

#include <vector>

#include "core/call.h"
#include "gpu/hopper/tilings.h"

namespace foveal::gpu::hopper {

std::vector<Tiling> sliding_tilings(Options options);

std::vector<Alternative> strip_forwards(Options options);

/// The most keys that a query sees before its own position, and after it.
i64 keys_behind(const MaskRule& mask);
i64 keys_ahead(const MaskRule& mask);

/// How many strips past its own a query's keys can lie.
i64 strips_ahead(const MaskRule& mask);

// Whether the backward, or the forward, can serve the call and is faster than the other kernels.
// If the call is invariant, its size does not count.
bool slides(const Call& call);
bool takes_strips(const Call& call);

}  // namespace foveal::gpu::hopper
