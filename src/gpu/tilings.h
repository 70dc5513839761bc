// Which Hopper kernels serve a call. The choice reads shapes and options, never device memory.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/call.h"
#include "gpu/kernels/hopper/params.h"

namespace foveal::gpu {

/// How the query heads are dealt to work items.
struct HeadGrouping {
  int per_item;
  int fold_log2;
};

struct Step {
  hopper::Tiling tiling;
  HeadGrouping heads;
};

struct BackwardSchedule {
  std::optional<Step> queries;  ///< The dq pass, unless dq is fused into the pass over the keys.
  std::vector<Step> keys;       ///< These have the same blocks, tiles and heads.
};

std::span<const hopper::Tiling> all_tilings();

Step forward_schedule(const Call& call);
BackwardSchedule backward_schedule(const Call& call);

int experiment(hopper::Pass pass);  // TUNING

}  // namespace foveal::gpu
