// The indexer, its gradient and its target. The same kernels serve every supported GPU.
#pragma once

#include "core/call.h"
#include "core/indexer.h"
#include "gpu/jit/program.h"

namespace foveal::gpu {

/// AMD's GPUs lack the shared memory for more than 128.
inline int largest_indexer_head(bool on_amd) { return on_amd ? 128 : 256; }

std::vector<const Helper*> indexer_helpers(const Target& target);

std::size_t workspace_bytes(const Call& call, const Indexing& indexing);
void run(const Call& call, const Indexing& indexing, const Resources& resources,
         const Target& target);

}  // namespace foveal::gpu
