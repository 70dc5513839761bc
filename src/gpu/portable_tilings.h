// The portable back end's tile sizes.
#pragma once

#include <optional>
#include <vector>

#include "core/call.h"
#include "gpu/kernels/portable/params.h"
#include "gpu/target.h"

namespace foveal::gpu::portable {

/// One for each pass and head size that calls can use there, smallest head sizes first.
std::vector<Tiling> tilings_for(Options options, const Target& target);

/// The pass's tiling for the call's head sizes, if it has one.
std::optional<Tiling> find_tiling(Pass pass, const Call& call, const Target& target);

/// The keys that a row must see for the fused pass to pay.
i64 fusion_break_even(const Tiling& tiling);

}  // namespace foveal::gpu::portable
