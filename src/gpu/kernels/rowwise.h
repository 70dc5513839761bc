// Parameters of the memory-bound kernels around the backward.
#pragma once

#include "gpu/kernels/plan.h"

namespace foveal::gpu {

constexpr int kRowwiseThreads = 256;

/// The fused backward sums dq in fp32, in panels of 64 columns: [panel][FoldedRows index][64].
/// Within a row, groups of 8 columns are permuted to avoid bank conflicts on the way through shared
/// memory.
struct QuerySums {
  float* data;
  i64 panel_rows;

  [[nodiscard]] FOVEAL_SHARED float* row(int panel, i64 index) const {
    return data + (panel * panel_rows + index) * 64;
  }
  FOVEAL_SHARED static int group_offset(int group, int index) { return (group ^ (index & 3)) * 8; }
};

struct StatisticsParams {
  Shape shape;
  View out, dout, lse, dlse;
  const VisibleKeys* visible_keys;
  RowStatistics* statistics;
  FoldedRows rows;
  bool staged;  ///< Most rows may see nothing.
};

struct RoundQueryParams {
  Shape shape;
  QuerySums sums;
  FoldedRows rows;
  const VisibleKeys* visible_keys;
  View dq;
  float scale;
  StagePlan stage;
};

/// Sums are contiguous fp32 copies of k's and v's shape.
struct RoundKeyParams {
  Shape shape;
  const float* dk_sums;
  const float* dv_sums;
  const Interval* visible_queries;
  View dk, dv;
};

struct SinkParams {
  const RowStatistics* statistics;
  FoldedRows rows;
  const float* sink;
  float* dsink;
  float* partial_sums;  ///< [heads][pieces]
  u32* blocks_done;
  const int* faulty;
  int heads;
  int pieces;
  bool staged;  ///< dsink is added to.
};

}  // namespace foveal::gpu
