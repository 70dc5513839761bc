// The host's half of planning: room for the plan, and the launches that write it.
#pragma once

#include "core/call.h"
#include "gpu/kernels/plan.h"
#include "gpu/schedule.h"
#include "gpu/stream.h"
#include "gpu/workspace.h"

namespace foveal::gpu {

/// With runs and the queries' intervals, but no work lists yet.
PlanParams reserve_plan(const Call& call, Workspace& workspace);

/// Adds the list that `step` draws from.
void reserve_work(PlanParams& plan, const Step& step, Workspace& workspace);

/// The multiprocessors that an attention kernel fills with blocks: all, but for a few in a stage.
int usable_multiprocessors(const Stream& stream, const Call& call);

/// Blocks on that many multiprocessors will draw from each work list.
void launch_plan(const Stream& stream, PlanParams& plan, int multiprocessors);

}  // namespace foveal::gpu
