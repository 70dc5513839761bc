// What the passes with resident queries share: their loaders, and the rows' statistics.
#pragma once

#include "gpu/hopper/pipeline/gathered_tiles.cuh"
#include "gpu/hopper/pipeline/query_rows.cuh"
#include "gpu/hopper/pipeline/tile_scores.cuh"

namespace foveal::gpu::hopper {

FOVEAL_DEVICE RowStatistics& statistics_of(const Params& params, const QueryRow& query) {
  const u32 row = query.batch * params.shape.q_rows + query.row;
  return params.statistics[params.statistics_rows.index(row, query.head)];
}

FOVEAL_DEVICE RowStatistics stored_statistics(const Params& params, const QueryRow& query) {
  return query.real ? statistics_of(params, query) : RowStatistics{};
}

/// The statistics of a thread's two queries, as TileScores reads them.
struct QueryPair {
  RowStatistics rows[2];

  FOVEAL_DEVICE void load_ahead() const {}
  [[nodiscard]] FOVEAL_DEVICE float lse2(int half, int) const { return rows[half].lse2; }
  [[nodiscard]] FOVEAL_DEVICE float delta(int half, int) const { return rows[half].delta; }
};

FOVEAL_DEVICE Origin query_origin(const Params& params, const Work& work, int warpgroup) {
  return {work.batch, work.row + (warpgroup * kWarpgroupRows >> params.fold_log2), work.head};
}

/// Padding among resident queries need not be zeroed: it affects only rows that are not stored.
template <class Pipeline>
FOVEAL_DEVICE void load_queries(const Pipeline& pipe, const TensorMap& map, u32 item, int warpgroup,
                                Origin origin) {
  pipe.copy(warpgroup).wait_empty(item);
  pipe.copy(warpgroup).fill(item, map, origin, kWarpgroupRows);
}

/// A loader warp's main loop. K's loader (kLeads) also writes each key's dropout word and global
/// row, and reports its progress to the scheduler warp.
template <bool kLeads, class Layout, class Pipeline>
FOVEAL_DEVICE void stream_keys(const Params& params, const Pipeline& pipe, const TensorMap& map) {
  if constexpr (kGathers) return gather_keys<kLeads, Layout>(params, pipe);
  constexpr Layout shared{};
  prefetch_map(map);
  u32 step = 0;
  each_item(shared.queue, [&](u32, const Work& work) {
    ListReader list;
    list.open(params, work);
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile, ++step) {
      if constexpr (kLeads) shared.queue.report_progress(work.tiles - tile, work.tiles);
      const int row =
          kListsTiles ? list.loaded(tile, kTileRows).row() : work.tile_begin(tile, kTileRows);
      list.load(tile + 1);
      const Origin origin{work.batch, row, work.kv_head};
      const int real_rows = work.streamed_padding - row;
      if constexpr (kLeads) shared.options.fill(params, work, step, row);
      pipe.wait_empty(step);
      pipe.fill(step, map, origin, real_rows);
    }
  });
}

}  // namespace foveal::gpu::hopper
