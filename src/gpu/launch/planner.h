// The host's half of planning: room for the plan, and the launches that write it.
#pragma once

#include "gpu/jit/launcher.h"
#include "gpu/plan/plan.h"
#include "gpu/runtime/workspace.h"

namespace foveal::gpu {

inline constexpr Helper kPlan{"plan", "gpu/plan/plan.cu", false};
inline constexpr Helper kRingPlan{"plan", "gpu/plan/plan_ring.cu", false, "-ring"};

/// With runs and the queries' intervals, but no work lists yet.
PlanParams reserve_plan(const Call& call, Workspace& workspace);

/// Gives a list its memory and adds it. Its `blocks` are those on one SM.
void reserve_work(PlanParams& plan, WorkList work, Workspace& workspace);

void launch_plan(const Launcher& launcher, const Call& call, PlanParams& plan);

}  // namespace foveal::gpu
