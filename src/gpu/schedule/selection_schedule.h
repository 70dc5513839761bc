// How a call with `select` deals its heads and tokens to items.
#pragma once

#include "gpu/schedule/schedule.h"

namespace foveal::gpu {

/// For the forward or dq.
Launch selecting_query_launch(const Call& call, const Variant* variant);

/// Changes the launches with resident keys, which follow those of dq. A query can see `reach` keys
/// before it selects.
void adapt_key_launches(const Call& call, const Platform& platform, i64 reach, Schedule& passes);

/// Their sizes, if the schedule has any. reserve_gathers() gives them memory.
Bundles bundles_of(const Call& call, const Schedule& passes);

}  // namespace foveal::gpu
