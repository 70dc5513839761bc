// The host's half of planning a selection.
#pragma once

#include "gpu/jit/launcher.h"
#include "gpu/plan/plan.h"
#include "gpu/runtime/workspace.h"

namespace foveal::gpu {

inline constexpr Helper kSelectPlan{"plan", "gpu/select/plan_select.cu", false, "-select"};

SelectPlan reserve_selection(const Call& call, Workspace& workspace);

/// Room for the most that any indices can need. `runs` and `items` bound the queries' runs and the
/// work list's items.
void reserve_gathers(PlanParams& plan, const WorkList& work, i64 runs, i64 items,
                     Workspace& workspace);

/// After the two planning kernels.
void launch_select_plan(const Launcher& launcher, const PlanParams& plan);

}  // namespace foveal::gpu
