// Shared memory and loaders of the passes with resident keys.
#pragma once

#include "gpu/kernels/hopper/bias_tile.cuh"
#include "gpu/kernels/hopper/ring.cuh"

namespace foveal::gpu::hopper {

constexpr bool kMakesDq = kPass == Pass::dq_dk_dv;
constexpr bool kMakesDk = kPass != Pass::dv;
constexpr bool kMakesDv = kPass != Pass::dk;

/// A streamed tile's statistics, each thread's columns side by side in fours.
struct TileStatistics {
  float4 lse2[kTileRows / 16][4];
  float4 delta[kTileRows / 16][4];

  /// Calls visit(half, i, the column's statistics) for every score that the thread holds.
  template <class Visit>
  FOVEAL_DEVICE void each(Visit visit) const {
    FOVEAL_UNROLL
    for (int group = 0; group < kTileRows / 16; ++group) {
      const float4 a = lse2[group][threadIdx.x % 4];
      const float4 b = delta[group][threadIdx.x % 4];
      const RowStatistics four[4] = {{a.x, b.x}, {a.y, b.y}, {a.z, b.z}, {a.w, b.w}};
      FOVEAL_UNROLL
      for (int j = 0; j < 8; ++j) {
        const int i = j / 4 * 2 + j % 2;
        visit(j / 2 % 2, 4 * group + i, four[i]);
      }
    }
  }

  FOVEAL_DEVICE static int position(int column) {
    return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
  }
};

struct Layout {
  using DsTile = Tile<kWarpgroupRows, kTileRows>;
  /// One more than `q` has, so that they can be on their way before its stage is free.
  static constexpr int kStatisticsStages = kTiling.score_stages + 1;
  static constexpr int kDsStages = 2;
  static constexpr int kDqStageBytes = 16 * 64 * 4;

  FOVEAL_DEVICE constexpr Layout() {}

  Arena arena;
  Board board{arena};
  Ring<kWarpgroupRows, kDim, kTiling.resident_stages, kWarpgroups> k{arena};
  Ring<kWarpgroupRows, kDimV, kTiling.resident_stages, kWarpgroups> v{arena, kMakesDk};
  Ring<kTileRows, kDim, kTiling.score_stages> q{arena};
  Ring<kTileRows, kDimV, kTiling.value_stages> dout{arena};
  /// The barriers of `q` guard these too.
  u32 statistics_stages = arena.take(kStatisticsStages * sizeof(TileStatistics));
  BiasTile bias{arena};

  // For the fused pass. Each math warp owns one dq stage.
  u32 ds_tiles = arena.take_tiles(kMakesDq ? kDsStages * kWarpgroups * DsTile::kBytes : 0);
  u32 dq_stages = arena.take_tiles(kMakesDq ? kMathWarps * kDqStageBytes : 0);

  FOVEAL_DEVICE void init() const {
    board.init();
    k.init(kMakesDq ? 8 : 4);
    v.init(4);
    q.init(kMathWarps, 1 + 32);
    dout.init(kMathWarps);
  }

  [[nodiscard]] FOVEAL_DEVICE u32 statistics(u32 step) const {
    return statistics_stages + step % kStatisticsStages * sizeof(TileStatistics);
  }

  [[nodiscard]] FOVEAL_DEVICE DsTile ds_tile(u32 step, int warpgroup) const {
    return {ds_tiles + (step % kDsStages * kWarpgroups + warpgroup) * DsTile::kBytes};
  }
};

/// A streamed tile's place among the statistics and dq's sums.
struct QueryTile {
  u32 first;
  int rows;  ///< At least the tile's, unless its batch row ends sooner.
};

/// An item's streamed tiles: for each fold of heads, from the last query down. Under a causal mask
/// the items of a document then start at the same tile, and find each other's in L2.
class QueryWalk {
 public:
  FOVEAL_DEVICE QueryWalk(const Params& params, const Work& work)
      : params_(params),
        tiles_(uniform(work.tiles)),
        begin_(uniform(work.band_begin)),
        left_(tiles_ * (params.heads_per_item >> params.fold_log2)),
        tile_(tiles_ - 1),
        head_(uniform(work.head)) {}

  [[nodiscard]] FOVEAL_DEVICE int left() const { return left_; }
  [[nodiscard]] FOVEAL_DEVICE int head() const { return head_; }
  [[nodiscard]] FOVEAL_DEVICE int row() const {
    return begin_ + tile_ * (kTileRows >> params_.fold_log2);
  }

  [[nodiscard]] FOVEAL_DEVICE QueryTile tile(const Work& work) const {
    const int flat_row = work.batch * params_.shape.q_rows + row();
    return {params_.statistics_rows.index(flat_row, head_),
            lesser(params_.shape.q_rows - row(), kTileRows) << params_.fold_log2};
  }

  FOVEAL_DEVICE void advance() {
    --left_;
    if (--tile_ < 0) {
      tile_ = tiles_ - 1;
      head_ += 1 << params_.fold_log2;
    }
  }

 private:
  const Params& params_;
  int tiles_;
  int begin_;
  int left_;
  int tile_;
  int head_;
};

FOVEAL_DEVICE void load_residents(const Params& params) {
  constexpr Layout shared{};
  each_item(shared.board, [&](u32 item, const Work& work) {
    const auto origin = [&](int w) {
      return Origin{work.batch, work.row + w * kWarpgroupRows, work.kv_head};
    };
    const auto load = [&](const auto& ring, const TensorMap& map, int w) {
      // Padding in a resident key reaches other rows only through dq.
      const int real_rows = kMakesDq ? work.resident_scrub - origin(w).row : kWarpgroupRows;
      ring.copy(w).wait_empty(item);
      ring.copy(w).fill(item, map, origin(w), real_rows);
    };
#pragma unroll 1
    for (int w = 0; w < kWarpgroups && kTiling.resident_stages == 1; ++w) {
      shared.k.prefetch(params.k, origin(w));
      if constexpr (kMakesDk) shared.v.prefetch(params.v, origin(w));
    }
#pragma unroll 1
    for (int w = 0; w < kWarpgroups; ++w) {
      if constexpr (kMakesDk) load(shared.v, params.v, w);
      load(shared.k, params.k, w);
    }
  });
}

/// Rows past the end become zeros.
FOVEAL_DEVICE void load_statistics(const Params& params, QueryTile tile, u32 target) {
  const RowStatistics* first = params.statistics + tile.first;
#pragma unroll 1
  for (int column = lane_index(); column < kTileRows; column += 32) {
    const bool inside = column < tile.rows;
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 4, %2;"
        "cp.async.ca.shared.global [%0 + %3], [%1 + 4], 4, %2;" ::"r"(
            shared_address(target + 4 * TileStatistics::position(column))),
        "l"(first + (inside ? column : 0)), "r"(inside ? 4 : 0), "n"(4 * kTileRows)
        : "memory");
  }
}

/// Every lane arrives once its statistics have landed.
FOVEAL_DEVICE void arrive_with_statistics(Barrier full) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(full.offset))
      : "memory");
}

/// A loader warp's whole life. The one for Q also brings the statistics and tells the scheduler how
/// far it is.
template <bool kLeads, class Ring>
FOVEAL_DEVICE void stream_queries(const Params& params, const Ring& ring, const TensorMap& map) {
  constexpr Layout shared{};
  u32 step = 0;
  each_item(shared.board, [&](u32, const Work& work) {
    QueryWalk walk(params, work);
    const int total = walk.left();
#pragma unroll 1
    for (; walk.left() > 0; walk.advance(), ++step) {
      if constexpr (kLeads) shared.board.report_progress(walk.left(), total);
      const int real_rows = lesser(work.stream_scrub - walk.row(), kTileRows) << params.fold_log2;
      if constexpr (kLeads) load_statistics(params, walk.tile(work), shared.statistics(step));
      ring.wait_empty(step);
      ring.fill(step, map, {work.batch, walk.row(), walk.head()}, real_rows);
      if constexpr (kLeads) arrive_with_statistics(ring.full(step));
    }
  });
}

}  // namespace foveal::gpu::hopper
