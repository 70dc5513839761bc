// Which Hopper kernels serve a call. The choice reads shapes and options, never device memory.
#pragma once

#include <span>
#include <vector>

#include "core/call.h"
#include "gpu/kernels/hopper/params.h"
#include "gpu/quantizer.h"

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

hopper::Options options_of(const Call& call);

std::span<const hopper::Tiling> tilings_for(hopper::Options options);
/// For calls with short rows and no score options.
std::span<const hopper::Tiling> narrow_tilings();

Step forward_schedule(const Call& call);
/// In which that step reads q, k and v under fp8.
Formats forward_formats(const Call& call);
Step bias_gradient_step(const Call& call);

/// In launch order. Keys are resident in the last step, and all such steps group heads alike.
std::vector<Step> backward_schedule(const Call& call);

}  // namespace foveal::gpu
