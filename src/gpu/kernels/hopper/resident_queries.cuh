// What the passes with resident queries share: their loaders, and who holds which query.
#pragma once

#include "gpu/kernels/hopper/ring.cuh"
#include "gpu/kernels/hopper/store.cuh"
#include "gpu/kernels/hopper/tile_scores.cuh"

namespace foveal::gpu::hopper {

/// One of the two queries that a math thread holds.
struct Query {
  u32 batch;
  u32 row;
  u32 head;
  bool real;  ///< False past the end of the item.

  FOVEAL_DEVICE Query(const Params& params, const Work& work, int half) {
    const int index = thread_row(half);
    const int token = index >> params.fold_log2;
    batch = work.batch;
    row = work.row + token;
    head = work.head + index - (token << params.fold_log2);
    real = token < work.rows;
  }

  template <class T>
  [[nodiscard]] FOVEAL_DEVICE T* in(const View& view) const {
    return view.at<T>(batch, row, head);
  }
};

FOVEAL_DEVICE RowStatistics& statistics_of(const Params& params, const Query& query) {
  const u32 row = query.batch * params.shape.q_rows + query.row;
  return params.statistics[params.statistics_rows.index(row, query.head)];
}

FOVEAL_DEVICE RowStatistics stored_statistics(const Params& params, const Query& query) {
  return query.real ? statistics_of(params, query) : RowStatistics{};
}

FOVEAL_DEVICE Origin query_origin(const Params& params, const Work& work, int warpgroup) {
  return {work.batch, work.row + (warpgroup * kWarpgroupRows >> params.fold_log2), work.head};
}

/// Padding among resident queries needs no scrubbing: it reaches only rows that are not stored.
template <class Ring>
FOVEAL_DEVICE void load_queries(const Ring& ring, const TensorMap& map, u32 item, int warpgroup,
                                Origin origin) {
  ring.copy(warpgroup).wait_empty(item);
  ring.copy(warpgroup).fill(item, map, origin, kWarpgroupRows);
}

FOVEAL_DEVICE void fetch_bias(const Params& params, const BiasTile& bias, const Work& work,
                              int tile) {
  bias.fetch(params, {work, work.tile_begin(tile, kTileRows), work.head});
}

/// A loader warp's whole life. The one for K tells the scheduler how far it is.
template <bool kReports, class Ring>
FOVEAL_DEVICE void stream_keys(const Board& board, const Ring& ring, const TensorMap& map) {
  u32 step = 0;
  each_item(board, [&](u32, const Work& work) {
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile, ++step) {
      if constexpr (kReports) board.report_progress(work.tiles - tile, work.tiles);
      const int row = work.tile_begin(tile, kTileRows);
      const Origin origin{work.batch, row, work.kv_head};
      const int real_rows = work.stream_scrub - row;
      ring.wait_empty(step);
      ring.fill(step, map, origin, real_rows);
    }
  });
}

}  // namespace foveal::gpu::hopper
