// The launches of the kernel that writes the backward's RowStatistics.
#pragma once

#include "gpu/schedule/schedule.h"

namespace foveal::gpu {

/// PassParams::late_heads, for the schedule's first launch.
int late_heads(const Call& call, const Schedule& schedule);

/// Fills in the threads and heads of `params`. `expected`: the planner will probably take it.
void launch_statistics(const Launcher& launcher, StatisticsParams params, int late_heads,
                       bool expected);

}  // namespace foveal::gpu
