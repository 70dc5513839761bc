// When a backward offers the schedule with stored dS, and how much memory and how many rounds it
// gets. See gpu/plan/stored_ds.h.
#pragma once

#include "gpu/schedule/schedule.h"

namespace foveal::gpu {

/// That schedule in place of these two passes, or no launches if it is unlikely to fit or to pay.
/// Unless Call::is_whole(), that is a guess, and the planner must be able to turn it down.
Schedule stored_schedule(const Call& call, const Platform& platform, const Schedule& passes);

}  // namespace foveal::gpu
