// Which calls need no planner, and what stands in for their plan. See gpu/plan/dense_work.h.
#pragma once

#include <span>

#include "gpu/schedule/schedule.h"

namespace foveal::gpu {

/// Whether these launches of a call can all compute their own items.
bool is_dense(const Call& call, std::span<const Launch> launches, int splits = 1);

/// For one launch of such a call. `list.blocks` counts those of the whole GPU.
DenseWork dense_work(const Call& call, const WorkList& list, int splits);

}  // namespace foveal::gpu
