// Shared memory and loaders of the split kernels, whose accumulators are too wide for a warpgroup.
//
// One math warpgroup, the *scorer*, turns scores into P or dS and leaves those *weights* in shared
// memory. Two more, the *summers*, multiply them with the streamed tile, each for some columns.
#pragma once

#include "gpu/hopper/pipeline/resident_keys.cuh"
#include "gpu/hopper/pipeline/resident_queries.cuh"
#include "gpu/hopper/split/params.h"

namespace foveal::gpu::hopper {

constexpr bool kQueriesStay = kTiling.queries_resident();
constexpr int kHeldColumns = kSplit.held_columns;
constexpr bool kKeepsValues = kTiling.keeps_values();
constexpr bool kStreamsValues = kTiling.streams_values();

/// Two stages of weights, on their way from the scorer to the summers.
class Weights : public PipelineBarriers<2> {
 public:
  using ByKeys = Tile<kTileRows, kWarpgroupRows>;

  FOVEAL_DEVICE constexpr explicit Weights(Arena& arena)
      : PipelineBarriers{arena.take(kBytes)},
        tiles_{arena.take_tiles(Stages::kBytes)},
        factors_(arena.take(kTiling.sends_factors() ? 2 * kFactorBytes : 0)),
        p_{arena.take_tiles(kStoresWeights ? ByKeys::kBytes : 0)},
        p_stored_{arena.take(kStoresWeights ? 8 : 0)} {}

  FOVEAL_DEVICE void init() const {
    PipelineBarriers::init(4, 8);
    if constexpr (kStoresWeights) p_stored_.init(1);
  }

  /// Where a stage has both, P is `operand` 0 and dS is 1. Returns what it wrote.
  FOVEAL_DEVICE Operand<kTileRows> write(u32 use, int operand,
                                         const Accumulator<kTileRows>& weights) const {
    Operand<kTileRows> rounded;
    rounded.round_from(weights);
    FOVEAL_UNROLL
    for (int i = 0; i < kGroups; ++i) tiles_.write(place(use, operand, i), rounded.columns(i));
    return rounded;
  }

  FOVEAL_DEVICE void publish(u32 use) const { full(use).arrive(); }

  /// The fence is slow, so the summers run it, which have time to spare.
  FOVEAL_DEVICE void acquire(u32 use) const {
    wait_full(use);
    fence_async_proxy();
  }

  [[nodiscard]] FOVEAL_DEVICE u64 columns(u32 use, int operand, int group) const {
    if constexpr (kStoresWeights) return ds_by_keys(use).rows(group);
    return tiles_.columns(place(use, operand, group));
  }

  // Weights that are stored for Bundles have a row for each key. There is room for one tile of P.

  [[nodiscard]] FOVEAL_DEVICE ByKeys ds_by_keys(u32 use) const {
    return {tiles_.offset + use % 2 * ByKeys::kBytes};
  }
  [[nodiscard]] FOVEAL_DEVICE ByKeys p_by_keys() const { return p_; }
  [[nodiscard]] FOVEAL_DEVICE bool has_room_for_p(u32 use) const {
    return p_stored_.complete(use - 1);
  }
  FOVEAL_DEVICE void wait_room_for_p(u32 use) const { p_stored_.wait(use - 1); }

  FOVEAL_DEVICE static void write_by_keys(ByKeys tile, const Accumulator<kTileRows>& weights) {
    Operand<kTileRows> rounded;
    rounded.round_from(weights);
    const u32 first = tile.transposed_address();
    FOVEAL_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      const u32* x = rounded.columns(i);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       first + i * 16 * 128),
                   "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                   : "memory");
    }
  }

  /// By one warp of the summers, after acquire(). Returns once TMA has read both tiles.
  FOVEAL_DEVICE void store(u32 use, const TensorMap& map, u32 slot) const {
    __syncwarp();
    store_box(ds_by_keys(use).offset, map, {0, static_cast<int>(slot), 0});
    store_box(p_.offset, map, {0, static_cast<int>(slot), 1});
    wait_stored();
    p_stored_.arrive();
  }

  /// In the forward, a stage also carries what to multiply the sums of a thread's rows by.
  [[nodiscard]] FOVEAL_DEVICE RowFactors& factors(u32 use) const {
    return (&shared_at<RowFactors>(factors_ + use % 2 * kFactorBytes))[threadIdx.x % 128 / 4];
  }

  /// In Pass::precise_dq it carries how far into the item's band its tile starts. The item's last
  /// stage has each row's excess in factors().own.
  [[nodiscard]] FOVEAL_DEVICE int& offset_in_band(u32 use) const {
    return reinterpret_cast<int&>(factors(use));
  }

  /// Split::lags, with named barriers: the scorer lets summer 0 issue its GEMM, and that summer 1.
  /// Each stage has its own, which is free again by the time that the stage is.
  FOVEAL_DEVICE static void pass_turn(u32 use, int summer) {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + 2 * summer + use % 2) : "memory");
  }
  FOVEAL_DEVICE static void wait_turn(u32 use, int summer) {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + 2 * summer + use % 2) : "memory");
  }

 private:
  using Stages = Tile<kWarpgroupRows, kTiling.weight_columns()>;
  static constexpr int kFactorBytes = kWarpgroupRows / 2 * sizeof(RowFactors);

  /// The stages alternate by groups of 16 columns, so that narrow ones share a panel.
  FOVEAL_DEVICE static int place(u32 use, int operand, int group) {
    return 2 * (operand * kGroups + group) | static_cast<int>(use % 2);
  }

  Stages tiles_;
  u32 factors_;
  ByKeys p_;
  Barrier p_stored_;
};

/// The stage of weights for a streamed tile. An item may take one more, for its last factors.
FOVEAL_DEVICE u32 use_of(u32 item, u32 step) {
  return kTiling.sends_factors() ? item + step : step;
}

/// `scores` are tiles of Q or K, and `values` of V or dO.
struct SplitLayout {
  static constexpr int kStatisticsStages = kTiling.statistics_stages();

  FOVEAL_DEVICE constexpr SplitLayout() {}

  Arena arena;
  WorkQueue queue{arena};
  TilePipeline<kWarpgroupRows, kDim - kHeldColumns, 1> resident_scores{arena};
  TilePipeline<kWarpgroupRows, kDimV, 1> resident_values{arena, kKeepsValues};
  TilePipeline<kTileRows, kDim, kTiling.score_stages> scores{arena};
  TilePipeline<kTileRows, kDimV, kTiling.value_stages> values{arena, kStreamsValues};
  Weights weights{arena};
  u32 statistics_stages = arena.take(kQueriesStay ? 0 : kStatisticsStages * TileStatistics::kBytes);
  OptionBuffers options{arena};

  /// A streamed tile is released by those summers that read it, or else by the scorer.
  FOVEAL_DEVICE void init() const {
    queue.init();
    resident_scores.init(4, kQueriesStay ? 1 : kLoaderArrivals);
    resident_values.init(4, kQueriesStay ? 1 : kLoaderArrivals);
    constexpr int kKeyArrivals = (kGathers && !kStreamsValues ? 2 : 1) * kLoaderArrivals;
    scores.init(4 * greater(kTiling.summers_of(false), 1), kQueriesStay ? kKeyArrivals : 1 + 32);
    values.init(4 * greater(kTiling.summers_of(true), 1), kLoaderArrivals);
    weights.init();
  }

  [[nodiscard]] FOVEAL_DEVICE u32 statistics(u32 step) const {
    return statistics_stages + step % kStatisticsStages * TileStatistics::kBytes;
  }
};

static_assert(SplitLayout{}.arena.taken() > split_buffer_bytes(kTiling, kOptions) &&
              SplitLayout{}.arena.taken() <= split_shared_bytes(kTiling, kOptions));

FOVEAL_DEVICE void gather_split_residents(const Params& params) {
  constexpr SplitLayout shared{};
  each_item(shared.queue, [&](u32 item, const Work& work) {
    if constexpr (kHeldColumns < kDim)
      gather_resident_keys<true>(params, shared.resident_scores, item, work, 0, kHeldColumns);
    if constexpr (kKeepsValues)
      gather_resident_keys<false>(params, shared.resident_values, item, work, 0);
  });
  finish_copies();
}

/// Padding among resident rows need not be zeroed: it affects only rows that are not stored.
FOVEAL_DEVICE void load_split_residents(const Params& params) {
  if constexpr (kGathers && !kQueriesStay) return gather_split_residents(params);
  constexpr SplitLayout shared{};
  const TensorMap& scores = kQueriesStay ? params.q : params.k;
  const TensorMap& values = kQueriesStay ? params.dout : params.v;
  each_item(shared.queue, [&](u32 item, const Work& work) {
    const Origin origin =
        kQueriesStay ? query_origin(params, work, pair_rank())
                     : Origin{work.batch, work.row + pair_rank() * kWarpgroupRows, work.kv_head};
    TilePipeline<kWarpgroupRows, kDim, 1>::prefetch(scores, origin);
    if constexpr (kKeepsValues) shared.resident_values.prefetch(values, origin);
    if constexpr (kHeldColumns < kDim) {
      shared.resident_scores.wait_empty(item);
      shared.resident_scores.fill<false>(
          item, scores, {origin.batch, origin.row, origin.head, kHeldColumns}, kWarpgroupRows);
    }
    if constexpr (kKeepsValues) {
      shared.resident_values.wait_empty(item);
      shared.resident_values.fill<false>(item, values, origin, kWarpgroupRows);
    }
  });
}

template <bool kLeads>
FOVEAL_DEVICE void stream_split(const Params& params, const auto& pipe) {
  if constexpr (!kQueriesStay) {
    stream_queries<kLeads, SplitLayout>(params, pipe, kLeads ? params.q : params.dout);
  } else if constexpr (kLeads || kStreamsValues) {
    stream_keys<kLeads, SplitLayout>(params, pipe, kLeads ? params.k : params.v);
  } else if constexpr (kGathers) {
    gather_keys<false, SplitLayout>(params, SplitLayout{}.scores);
  } else {
    each_item(SplitLayout{}.queue, [](u32, const Work&) {});
  }
}

}  // namespace foveal::gpu::hopper
