// The host's half of planning a UserMask.
#pragma once

#include "gpu/jit/launcher.h"
#include "gpu/plan/plan.h"
#include "gpu/runtime/workspace.h"

namespace foveal::gpu {

inline constexpr Helper kMaskPlan{"plan", "gpu/mask/plan_mask.cu", false, "-mask"};

/// Then each query head has tile lists of its own, and no tile folds several.
bool differs_between_heads(const UserMask& mask);

MaskPlan reserve_mask(const Call& call, Workspace& workspace);

TileLists reserve_tile_lists(const PlanParams& plan, const WorkList& work, Workspace& workspace);

/// Between the two planning kernels, where the planner chooses the backward's passes.
void launch_mask_choice(const Launcher& launcher, const Call& call, const PlanParams& plan);

/// After the two planning kernels.
void launch_mask_plan(const Launcher& launcher, const Call& call, const PlanParams& plan);

}  // namespace foveal::gpu
