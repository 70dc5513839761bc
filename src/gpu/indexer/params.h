// What the host and the indexer's kernels agree on.
#pragma once

#include "core/indexer.h"
#include "gpu/portable/params.h"

namespace foveal::gpu {

// The kernels use the portable family's matrices, whose sizes and shared memory a Tiling sets.
// `dim` is the largest head size that they take: 128 or 256.

/// Resident keys in registers, against two stages of 64 streamed heads.
FOVEAL_SHARED constexpr portable::Tiling score_tiling(int dim) {
  return {Pass::forward, dim, 0, 4, 1, 8192 / dim, 64, 16, 2, true, true, 2};
}

/// 64 heads, 64 gathered keys, and in place of the values a 64 x 64 tile of gradients.
FOVEAL_SHARED constexpr portable::Tiling list_tiling(int dim) {
  return {Pass::forward, dim, 64, 4, 1, 16, 64, 64, 1, false, true, dim > 128 ? 2 : 3};
}

constexpr int kScoreQueries = 64;  ///< A group: the queries of one block of the kernel that scores.
constexpr int kChooseThreads = 512;
constexpr int kSweepThreads = 256;

/// Scores are made and chosen from in chunks of consecutive groups.
struct TopKeysParams : Indexing {
  u32* ranks;  ///< [the chunk's queries, pitch]: each block's score, as an integer of equal order.
  int pitch;
  i64 first_group;

  [[nodiscard]] FOVEAL_SHARED int groups_per_line() const {
    return ceil_div(shape.q_rows, kScoreQueries);
  }
};

struct ListParams : Indexing {
  float scale;
  /// A deterministic dk is summed here in fixed point, where the order of additions is of no
  /// account. Otherwise null.
  u64* exact_sums;
  u32* largest;  ///< The bits of the largest magnitudes in dscores, weights and q.
};

}  // namespace foveal::gpu
