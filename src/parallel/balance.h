// The balanced layout: equal rows and equal work for every rank, with few rows moved. The work is
// that of the batch's spans if it has any, and else that of a causal mask.
#pragma once

#include <vector>

#include "parallel/batch.h"

namespace foveal::parallel {

struct Chunk {
  int rank = 0;
  int rows = 0;
};

/// The global rows [0, ranks * rows) in order, with `rows` of them for each rank.
[[nodiscard]] std::vector<Chunk> balance(const Batch& batch, int ranks, int rows);

}  // namespace foveal::parallel
