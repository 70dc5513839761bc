#pragma once

#include "core/call.h"
#include "core/indexer.h"

namespace foveal::cpu {

void run(const Call& call, const Indexing& indexing, const Resources& resources);

}  // namespace foveal::cpu
