// The balanced layout: equal rows and equal causal work for every rank, with few rows moved.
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
