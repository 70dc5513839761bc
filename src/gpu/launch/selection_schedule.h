// How a call with `select` deals its heads and tokens to items.
#pragma once

#include "gpu/launch/schedule.h"

namespace foveal::gpu {

/// For the forward or dq.
Launch selecting_query_launch(const Call& call, const Variant* variant);

/// Changes the launches with resident keys, which follow those of dq. A query can see `reach` keys
/// before it selects.
void adapt_key_launches(const Call& call, i64 reach, Schedule& passes);

}  // namespace foveal::gpu
