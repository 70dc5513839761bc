// The host's half of planning: room for the plan, and the launches that write it.
#pragma once

#include "core/call.h"
#include "gpu/driver.h"
#include "gpu/kernels/plan.h"
#include "gpu/tilings.h"
#include "gpu/workspace.h"

namespace foveal::gpu {

/// With runs and the queries' intervals, but no work lists yet.
PlanParams reserve_plan(const Call& call, Workspace& workspace);

/// Adds the list that `step` draws from.
void reserve_work(PlanParams& plan, const Step& step, Workspace& workspace);

/// How many blocks an attention kernel gets: one per multiprocessor, but for a few in a stage.
int persistent_blocks(const Stream& stream, const Call& call);

/// `blocks` will draw from each work list.
void launch_plan(const Stream& stream, PlanParams& plan, int blocks);

}  // namespace foveal::gpu
