// The kernel that writes the backward's RowStatistics, where no attention kernel does.
//
// It may run on a few SMs beside the pass that needs them, so it keeps as many loads in flight, and
// spends as few instructions on each, as one SM's bandwidth demands.
#pragma once

#include "gpu/common/rowwise.h"
#include "gpu/common/statistics.cuh"
#include "gpu/device/element.cuh"

namespace foveal::gpu {

/// Consecutive queries of one head, and which of the lanes that share them this thread is.
struct NeighbourRows {
  u32 batch;
  u32 row;
  u32 head;
  int rows;  ///< 0 for a thread past the last group. It reads the first.
  int part;

  FOVEAL_DEVICE NeighbourRows(const StatisticsParams& params, u32 number) {
    const u32 heads = params.heads.size();
    const u32 per_batch = params.groups_per_batch();
    const bool exists = number / heads < per_batch * params.shape.batch;
    const u32 place = exists ? number / heads : 0;
    head = params.heads.begin + number % heads;
    batch = place / per_batch;
    row = place % per_batch << params.rows_log2;
    rows = exists ? lesser(params.shape.q_rows - static_cast<int>(row), 1 << params.rows_log2) : 0;
    part = thread_index() & (params.lanes() - 1);
  }

  [[nodiscard]] FOVEAL_DEVICE u32 flat_row(const Shape& shape) const {
    return batch * shape.q_rows + row;
  }
};

/// rowsum(dout * out) of row `first + part % 4` of the group. Past its end, the last one repeats.
FOVEAL_DEVICE float four_dots(const StatisticsParams& params, const NeighbourRows& group,
                              int first) {
  const int last = greater(group.rows - 1, 0);
  float dots[4] = {};
#pragma unroll 1
  for (int column = 8 * group.part; column < params.shape.dim_v; column += 8 * params.lanes()) {
    const auto load = [&](const View& view, uint4(&rows)[4]) {
      const Element* top = view.at<Element>(group.batch, group.row, group.head) + column;
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const u32 row = lesser(first + i, last);
        rows[i] = *reinterpret_cast<const uint4*>(top + row * view.row_stride);
      }
    };
    uint4 out[4];
    uint4 dout[4];
    load(params.out, out);
    load(params.dout, dout);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) dots[i] = add_dots(dots[i], out[i], dout[i]);
  }
  // Each exchange halves the rows that a lane sums.
  const auto exchange = [&](float even, float odd, int bit) {
    const bool takes_odd = (group.part & bit) != 0;
    return (takes_odd ? odd : even) + __shfl_xor_sync(kAllLanes, takes_odd ? even : odd, bit);
  };
  const float dot = exchange(exchange(dots[0], dots[1], 1), exchange(dots[2], dots[3], 1), 2);
  return sum_over_lanes(dot, 4, params.lanes());
}

/// Zeroes the group's rows of a fused pass's accumulator.
FOVEAL_DEVICE void zero_dq(const StatisticsParams& params, const NeighbourRows& group) {
  const int width = params.accum.panel_columns;
#pragma unroll 1
  for (int i = 0; i < group.rows; ++i) {
    const u32 index = params.rows.index(group.flat_row(params.shape) + i, group.head);
#pragma unroll 1
    for (int panel = 0; panel * width < params.accum.columns; ++panel) {
      auto* row = reinterpret_cast<float4*>(params.accum.row(panel, index, width));
#pragma unroll 1
      for (int four = group.part; four < width / 4; four += params.lanes())
        row[four] = {0, 0, 0, 0};
    }
  }
}

FOVEAL_DEVICE void write_statistics(const StatisticsParams& params, const NeighbourRows& group) {
  const u32 flat_row = group.flat_row(params.shape) + group.part;
  const auto own = [&](const View& view) {
    return view.at<const float>(group.batch, group.row + group.part, group.head);
  };
  const bool has_row = group.part < group.rows;
  const float lse = has_row ? *own(params.lse) : 0.0F;
  const float dlse = has_row && params.dlse.data != nullptr ? *own(params.dlse) : 0.0F;
  const int4 ends = has_row ? visible_ends(params.visible_keys, flat_row) : int4{};
  // Most rows of a ring step may see nothing. Other calls do not wait for this load to find out.
  const bool idle =
      params.in_ring &&
      __ballot_sync(kAllLanes, has_row && !params.visible_keys[flat_row].empty()) == 0;
  float dot = 0;
#pragma unroll 1
  for (int first = 0; first < 1 << params.rows_log2 && !idle; first += 4) {
    const float dots = four_dots(params, group, first);
    if (group.part >= first) dot = dots;
  }
  if (static_cast<int>(group.head) < params.progress.first_heads) zero_dq(params, group);
  if (sees_nothing(ends)) return;
  if (params.corrections.data != nullptr) dot += own(params.corrections)[params.shape.dim];
  params.statistics[params.rows.index(flat_row, group.head)] = row_statistics(lse, dot, dlse);
}

extern "C" __global__ __launch_bounds__(kMostStatisticsThreads, 1) void foveal_write_statistics(
    const __grid_constant__ StatisticsParams params) {
  wait_for_earlier_kernels();
  if (!params.threads.choice.taken()) return;
  if (params.progress.counters != nullptr && params.heads.begin == 0 && blockIdx.x == 0) {
    for (int i = thread_index(); i < DqProgress::size(params.shape.heads); i += params.block)
      params.progress.counters[i] = 0;
  }
  const auto groups = static_cast<u32>(params.threads.count >> params.lanes_log2);
  const u32 per_block = params.block >> params.lanes_log2;
#pragma unroll 1
  for (u32 first = blockIdx.x * per_block; first < groups; first += gridDim.x * per_block)
    write_statistics(params, {params, first + (threadIdx.x >> params.lanes_log2)});
}

}  // namespace foveal::gpu
