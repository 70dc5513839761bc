// The Hopper back end's tile sizes.
#pragma once

#include <optional>
#include <span>

#include "core/call.h"
#include "gpu/kernels/hopper/params.h"

namespace foveal::gpu::hopper {

std::span<const Tiling> tilings_for(Options options);
/// For calls with short rows and no score options.
std::span<const Tiling> narrow_tilings();

/// The smallest tiling of the pass that holds the head sizes.
std::optional<Tiling> find_tiling(Pass pass, const Call& call);

/// The keys that a row must see for the fused pass to pay.
i64 fusion_break_even(const Tiling& tiling);

}  // namespace foveal::gpu::hopper
