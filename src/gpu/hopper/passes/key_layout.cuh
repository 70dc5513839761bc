// Shared memory of the pass over the keys, and the loader of its resident rows.
#pragma once

#include "gpu/hopper/passes/dq_upkeep.cuh"
#include "gpu/hopper/pipeline/resident_keys.cuh"

namespace foveal::gpu::hopper {

constexpr bool kMakesDq = kPass == Pass::dq_dk_dv;
/// Whether each warpgroup skips the first or last tiles of an item that its own keys do not see.
constexpr bool kHalvesSkip = !kMakesDq && !kListsTiles && !kGathers;
constexpr int kDqColumns = kMakesDq ? kTiling.dq_columns() : kPanelColumns;

/// Maps a warpgroup to its place in the ping-pong order, and back. Under a causal mask the
/// warpgroup of an item's upper keys finishes first. It has the first turn, so that it can start
/// the next item while the other stores dk and dv.
FOVEAL_DEVICE int in_turn_order(int index) { return kHalvesSkip ? kWarpgroups - 1 - index : index; }

struct Layout {
  using DsTile = Tile<kWarpgroupRows, kTileRows>;
  static constexpr int kStatisticsStages = kTiling.statistics_stages();
  static constexpr int kDsStages = 2;
  static constexpr int kDqStageBytes = 16 * kDqColumns * 4;

  FOVEAL_DEVICE constexpr Layout() {}

  Arena arena{kTiling.shared_bytes()};
  WorkQueue queue{arena};
  TilePipeline<kWarpgroupRows, kDim, kTiling.resident_stages, kWarpgroups, kDqColumns> k{arena};
  TilePipeline<kWarpgroupRows, kDimV, kTiling.resident_stages, kWarpgroups> v{arena};
  TilePipeline<kTileRows, kDim, kTiling.score_stages> q{arena};
  TilePipeline<kTileRows, kDimV, kTiling.value_stages> dout{arena};
  /// The barriers of `q` guard these too.
  u32 statistics_stages = arena.take(kStatisticsStages * TileStatistics::kBytes);
  OptionBuffers options{arena};

  // For the fused pass. Each math warp owns one dq stage.
  u32 ds_tiles = arena.take_tiles(kMakesDq ? kDsStages * kWarpgroups * DsTile::kBytes : 0);
  u32 dq_stages = arena.take_tiles(kMakesDq ? kMathWarps * kDqStageBytes : 0);
  DqUpkeep upkeep{arena, kMakesDq};

  FOVEAL_DEVICE void init() const {
    queue.init(kMathWarps + (kMakesDq ? 2 : 3));  // The upkeep follows no items.
    if constexpr (kMakesDq) upkeep.init();
    k.init(kMakesDq ? 8 : 4, kLoaderArrivals);
    v.init(4, kLoaderArrivals);
    q.init(kMathWarps, 1 + 32);
    dout.init(kMathWarps, kLoaderArrivals);
  }

  [[nodiscard]] FOVEAL_DEVICE u32 statistics(u32 step) const {
    return statistics_stages + step % kStatisticsStages * TileStatistics::kBytes;
  }

  [[nodiscard]] FOVEAL_DEVICE DsTile ds_tile(u32 step, int warpgroup) const {
    return {ds_tiles + (step % kDsStages * kWarpgroups + warpgroup) * DsTile::kBytes};
  }
};

FOVEAL_DEVICE void gather_residents(const Params& params) {
  constexpr Layout shared{};
  each_item(shared.queue, [&](u32 item, const Work& work) {
#pragma unroll 1
    for (int w = 0; w < kWarpgroups; ++w) {
      gather_resident_keys<true>(params, shared.k.copy(w), item, work, w * kWarpgroupRows);
      gather_resident_keys<false>(params, shared.v.copy(w), item, work, w * kWarpgroupRows);
    }
  });
  finish_copies();
}

FOVEAL_DEVICE void load_residents(const Params& params) {
  if constexpr (kGathers) return gather_residents(params);
  constexpr Layout shared{};
  prefetch_map(params.k);
  prefetch_map(params.v);
  each_item(shared.queue, [&](u32 item, const Work& work) {
    const auto origin = [&](int w) {
      return Origin{work.batch, work.row + w * kWarpgroupRows, work.kv_head};
    };
    const auto load = [&](const auto& pipe, const TensorMap& map, int w) {
      // Padding in a resident key reaches other rows only through dq.
      const int real_rows = kMakesDq ? work.resident_padding - origin(w).row : kWarpgroupRows;
      pipe.copy(w).wait_empty(item);
      pipe.copy(w).fill(item, map, origin(w), real_rows);
    };
#pragma unroll 1
    for (int w = 0; w < kWarpgroups && kTiling.resident_stages == 1; ++w) {
      shared.k.prefetch(params.k, origin(w));
      shared.v.prefetch(params.v, origin(w));
    }
    if constexpr (kMakesDq) {
      shared.upkeep.admit(params, work);
      // Each warpgroup is done with its V well before both are done with K.
#pragma unroll 1
      for (int w = 0; w < kWarpgroups; ++w) load(shared.v, params.v, w);
    }
#pragma unroll 1
    for (int turn = 0; turn < kWarpgroups; ++turn) {
      const int w = in_turn_order(turn);
      if constexpr (!kMakesDq) load(shared.v, params.v, w);
      load(shared.k, params.k, w);
    }
    if constexpr (kMakesDq) {
      if (item > 0) shared.queue.await_release(item - 1);
      DqUpkeep::announce(params, work);
    }
  });
  if constexpr (kMakesDq) shared.upkeep.end();
}

}  // namespace foveal::gpu::hopper
