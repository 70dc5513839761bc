// Shared memory of the forward of a short window, and the producer warps that fill it.
#pragma once

#include "gpu/hopper/passes/epilogue.cuh"
#include "gpu/hopper/pipeline/masks.cuh"
#include "gpu/hopper/pipeline/tile_pipeline.cuh"

namespace foveal::gpu::hopper {

constexpr int kStripKeys = kTiling.sliding.scored_keys;

struct alignas(16) StripPlace {
  int batch;
  int row;
  int head;
  int tokens;     ///< It may have none. -1 ends the warpgroup's work.
  u32 item;       ///< Whose K and V it uses,
  int first_key;  ///< from this row of their tiles.
  int ends_item;  ///< Whether it is the warpgroup's last strip of that item.
};

/// All that a math warpgroup knows of its work.
struct QueryStrip : StripPlace {
  float sinks[kTileHeads];
  /// A bit for each score that a thread holds: [warp][lane % 4][half].
  alignas(16) u64 visible[4][4][2];
};

struct ForwardLayout {
  /// Strips are numbered over all items. Each stage always serves the same warpgroup.
  static constexpr int kStages = kTiling.resident_stages * kWarpgroups;
  using Results = Tile<kWarpgroupRows, kDimV>;

  FOVEAL_DEVICE constexpr ForwardLayout() {}

  Arena arena;
  WorkQueue queue{arena};
  TilePipeline<kWarpgroupRows, kDim, kStages> q{arena};
  /// The barriers of `q` guard these too. A full one also says that K and V have arrived.
  u32 strips = arena.take(kStages * sizeof(QueryStrip));
  TilePipeline<kTileRows, kDim, kTiling.score_stages> k{arena};
  TilePipeline<kTileRows, kDimV, kTiling.value_stages> v{arena};
  u32 result_tiles = arena.take_tiles(kWarpgroups * Results::kBytes);

  FOVEAL_DEVICE void init() const {
    queue.init(3);  // The math warps follow no items.
    q.init(4, 2);
    k.init(kMathWarps);
    v.init(kMathWarps);
  }

  [[nodiscard]] FOVEAL_DEVICE QueryStrip& strip(u32 use) const {
    return shared_at<QueryStrip>(strips + use % kStages * sizeof(QueryStrip));
  }
  [[nodiscard]] FOVEAL_DEVICE Results results(int warpgroup) const {
    return {result_tiles + warpgroup * Results::kBytes};
  }
};

/// How an item is cut into strips. Their keys start a multiple of 16 into its tile, which is a step
/// of the GEMM of P V. So a query's sums do not depend on its strip, as `invariant` demands. Where
/// whole strips would then reach too far, a shorter first one aligns the others.
class ItemStrips {
 public:
  FOVEAL_DEVICE ItemStrips(const Params& params, const Work& work)
      : rows_(uniform(work.rows)),
        first_key_(uniform(work.row + work.diagonal - params.keys_behind - work.band_begin)) {
    const int rest = first_key_ & (kStripTokens - 1);
    lacking_ = rest + params.keys_behind + params.keys_ahead > kSlidingReach ? rest : 0;
  }

  /// Each warpgroup needs one, to release K and V.
  [[nodiscard]] FOVEAL_DEVICE int count() const {
    return greater(ceil_div(lacking_ + rows_, kStripTokens), int{kWarpgroups});
  }

  /// Counted from the item's first.
  [[nodiscard]] FOVEAL_DEVICE Interval tokens(int strip) const {
    const int begin = strip * kStripTokens - lacking_;
    return {clamped(begin, 0, rows_), lesser(begin + kStripTokens, rows_)};
  }

  [[nodiscard]] FOVEAL_DEVICE int first_key(int strip) const {
    return clamped(first_key_ + tokens(strip).begin, 0, kTileRows - kStripKeys) & -16;
  }

 private:
  int rows_;
  int first_key_;  // Of the first query's window. It can lie before the document, and the tile.
  int lacking_;    // The tokens that the first strip lacks.
};

FOVEAL_DEVICE void load_strips(const Params& params) {
  constexpr ForwardLayout shared{};
  prefetch_map(params.q);
  u32 use = 0;
  each_item(shared.queue, [&](u32, const Work& work) {
    const ItemStrips strips(params, work);
    const Origin first{uniform(work.batch), uniform(work.row), uniform(work.head)};
#pragma unroll 1
    for (int strip = 0; strip < strips.count(); ++strip, ++use) {
      shared.queue.report_progress(strips.count() - strip, strips.count());
      const Origin origin{first.batch, first.row + strips.tokens(strip).begin, first.head};
      shared.q.wait_empty(use);
      shared.q.fill(use, params.q, origin, kWarpgroupRows);
    }
  });
}

FOVEAL_DEVICE void load_windows(const Params& params) {
  constexpr ForwardLayout shared{};
  prefetch_map(params.k);
  prefetch_map(params.v);
  each_item(shared.queue, [&](u32 item, const Work& work) {
    const auto load = [&](const auto& pipe, const TensorMap& map) {
      pipe.wait_empty(item);
      pipe.fill(item, map, {work.batch, work.band_begin, work.kv_head},
                work.streamed_padding - work.band_begin);
    };
    load(shared.k, params.k);
    load(shared.v, params.v);
  });
}

FOVEAL_DEVICE Interval band_of(const Params& params, int batch, int row) {
  if (is_dense(params)) return params.dense.seen_by(row);
  return load_interval(&params.visible_keys[batch * params.shape.q_rows + row].band);
}

/// The main loop of the warp that writes each QueryStrip. Four lanes make a token's mask.
FOVEAL_DEVICE void describe_strips(const Params& params) {
  constexpr ForwardLayout shared{};
  const int token = lane_index() / 4;
  u32 use = 0;
  each_item(shared.queue, [&](u32 item, const Work& work) {
    const ItemStrips strips(params, work);
    const Origin first{uniform(work.batch), uniform(work.row), uniform(work.head)};
    const int tile_begin = uniform(work.band_begin);
    const auto keys_of = [&](int strip) {
      const Interval tokens = strips.tokens(strip);
      return band_of(params, first.batch, first.row + lesser(tokens.begin + token, tokens.end - 1));
    };
    Interval keys = keys_of(0);
    const float sink = sink_of(params, first.head + lane_index() % kTileHeads);
    shared.k.wait_full(item);
    shared.v.wait_full(item);
#pragma unroll 1
    for (int number = 0; number < strips.count(); ++number, ++use) {
      const Interval columns = own_columns(params, keys, tile_begin + strips.first_key(number));
      keys = keys_of(number + 1);
      QueryStrip& strip = shared.strip(use);
      shared.q.wait_empty(use);
      strip.visible[token / 2][lane_index() % 4][token % 2] =
          column_bits(columns, 0) | u64{column_bits(columns, 32)} << 32;
      strip.sinks[lane_index() % kTileHeads] = sink;
      const Interval tokens = strips.tokens(number);
      const StripPlace place{first.batch,
                             first.row + tokens.begin,
                             first.head,
                             tokens.size(),
                             item,
                             strips.first_key(number),
                             int{number + kWarpgroups >= strips.count()}};
      if (lane_index() == 0) static_cast<StripPlace&>(strip) = place;
      shared.q.full(use).arrive();
    }
  });
#pragma unroll 1
  for (const u32 end = use + kWarpgroups; use < end; ++use) {
    shared.q.wait_empty(use);
    if (lane_index() == 0) shared.strip(use).tokens = -1;
    shared.q.full(use).arrive();
    shared.q.full(use).arrive();  // In place of the loader of Q.
  }
}

}  // namespace foveal::gpu::hopper
