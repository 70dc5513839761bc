// Parameters of the memory-bound kernels around the attention kernels.
#pragma once

#include "gpu/plan/plan.h"

namespace foveal::gpu {

constexpr int kRowwiseThreads = 256;
constexpr int kMostStatisticsThreads = 1024;

/// The fp32 accumulator of dq in a fused backward, by FoldedRows index.
///
/// Hopper's are in panels: [panel][index][column]. Within a row, groups of 8 columns are permuted
/// to avoid bank conflicts on the way through shared memory. The portable kernels' are in squares
/// of 8 x 8, as a wave holds them: [index / 8][group of columns][index % 8][8].
struct DqAccumulator {
  float* data;
  i64 panel_rows;
  int columns;        ///< Of a whole row.
  int panel_columns;  ///< 0 for squares.

  [[nodiscard]] FOVEAL_SHARED float* row(int panel, i64 index, int width) const {
    return data + (panel * panel_rows + index) * width;
  }
  /// Four rows of a panel must cover all banks. How many groups swap places to that end.
  FOVEAL_SHARED static constexpr int swizzled_groups(int width) { return width % 32 == 0 ? 4 : 2; }
  FOVEAL_SHARED static int group_offset(int group, int index, int width) {
    return (group ^ (swizzled_groups(width) == 4 ? index & 3 : index >> 1 & 1)) * 8;
  }

  FOVEAL_SHARED static constexpr i64 square_offset(u32 index, u32 column, u32 columns) {
    return i64{index / 8} * (8 * columns) + (index % 8 * 8 + column / 8 * 64 + column % 8);
  }

  /// Eight columns of a row, in either layout.
  [[nodiscard]] FOVEAL_SHARED const float* group(u32 index, int number) const {
    if (panel_columns == 0) return data + square_offset(index, 8 * number, columns);
    const int panel = 8 * number < panel_columns ? 0 : 1;
    return row(panel, index, panel_columns) +
           group_offset(number - panel * panel_columns / 8, static_cast<int>(index), panel_columns);
  }
};

/// The counters through which a fused pass zeroes and rounds that accumulator itself. They start at
/// zero. See gpu/hopper/passes/dq_upkeep.cuh.
struct DqProgress {
  static constexpr int kMostBlocks = 192;

  u32* counters;    ///< Null if the kernels around it do all of that.
  int first_heads;  ///< Those that are zero when it starts.

  FOVEAL_SHARED static constexpr int size(int heads) { return 2 + kMostBlocks + heads; }
  /// Pieces to zero.
  [[nodiscard]] FOVEAL_SHARED u32* drawn() const { return counters; }
  /// This many of the last heads are not rounded when it ends.
  [[nodiscard]] FOVEAL_SHARED u32* heads_left() const { return counters + 1; }
  /// The first head that a block may still add to.
  [[nodiscard]] FOVEAL_SHARED u32* open(u32 block) const { return counters + 2 + block; }
  /// Pieces of an item's heads, from this one.
  [[nodiscard]] FOVEAL_SHARED u32* zeroed(int head) const { return open(kMostBlocks) + head; }
};

/// A kernel's threads. Its blocks loop over them, so that a launch that is not taken can be small.
struct Threads {
  i64 count;
  Choice choice;
};

struct ZeroParams {
  Threads threads;
  float* data;
};

struct StatisticsParams {
  Threads threads;
  int block;  ///< Threads in each block.
  Shape shape;
  Interval heads;  ///< Those of this launch.
  /// A *group* is 2^rows_log2 consecutive queries of one head, which 2^lanes_log2 lanes share. It
  /// has at least four rows, and no more rows than lanes.
  int rows_log2;
  int lanes_log2;
  View out, dout, lse, dlse;
  const VisibleKeys* visible_keys;
  RowStatistics* statistics;
  FoldedRows rows;
  bool in_ring;         ///< Most rows may see nothing.
  View corrections;     ///< RingStep's, once they are complete.
  DqAccumulator accum;  ///< It zeroes `progress`, and the first heads of this.
  DqProgress progress;

  [[nodiscard]] FOVEAL_SHARED int lanes() const { return 1 << lanes_log2; }
  [[nodiscard]] FOVEAL_SHARED u32 groups_per_batch() const {
    return (shape.q_rows + (1U << rows_log2) - 1) >> rows_log2;
  }
};

struct RoundQueryParams {
  Threads threads;
  Shape shape;
  DqAccumulator accum;
  FoldedRows rows;
  const VisibleKeys* visible_keys;
  View dq;
  float scale;
  RingStepPlan ring_step;
  DqProgress progress;
};

/// The accumulators are contiguous fp32 arrays of k's and v's shape, but with `parts` for each
/// head.
struct RoundKeyParams {
  Threads threads;
  Shape shape;
  const float* dk_accum;
  const float* dv_accum;
  int parts;
  const Interval* visible_queries;
  View dk, dv;
  bool in_ring;  ///< dk and dv are fp32, and are added to.
};

struct SinkParams {
  Choice choice;
  const RowStatistics* statistics;
  FoldedRows rows;
  const float* sink;
  float* dsink;
  float* partial_sums;  ///< [heads][pieces]
  u32* blocks_done;
  const int* faulty;
  int heads;
  int pieces;
  bool in_ring;  ///< dsink is added to.
};

struct MergeParams {
  Threads threads;
  Shape shape;
  KeySplits splits;
  int lanes;  ///< A power of two. This many threads share 8 columns, each with some of the splits.
  const VisibleKeys* visible_keys;
  const float* sink;
  View out, lse;
};

}  // namespace foveal::gpu
