// The forward of a short window, in which a query meets all its keys at once.
//
// An item's keys are a single tile. Its queries are cut into strips of eight tokens in eight heads,
// which the math warpgroups take in turn. A strip multiplies only the part of the tile that it can
// see. Its softmax needs no rescaling, and no warpgroup waits for another.
#include "gpu/hopper/passes/epilogue.cuh"
#include "gpu/hopper/pipeline/masks.cuh"
#include "gpu/hopper/pipeline/tile_pipeline.cuh"

namespace foveal::gpu::hopper {
namespace {

constexpr int kStripKeys = kTiling.sliding.scored_keys;
constexpr int kKeyStep = 16;  // Of the GEMM of P V.

struct Layout {
  FOVEAL_DEVICE constexpr Layout() {}

  Arena arena;
  WorkQueue queue{arena};
  /// Strips are numbered over all items. Each stage always serves the same warpgroup.
  TilePipeline<kWarpgroupRows, kDim, kTiling.resident_stages * kWarpgroups> q{arena};
  TilePipeline<kTileRows, kDim, kTiling.score_stages> k{arena};
  TilePipeline<kTileRows, kDimV, kTiling.value_stages> v{arena};

  FOVEAL_DEVICE void init() const {
    queue.init();
    q.init(4);
    k.init(kMathWarps);
    v.init(kMathWarps);
  }
};

constexpr Layout kShared{};

/// An item's strips. Their keys start a multiple of kKeyStep into the tile, so a query's sums do
/// not depend on its strip, which `invariant` needs. Where whole strips would then reach too far, a
/// shorter first one aligns the others.
class Strips {
 public:
  FOVEAL_DEVICE Strips(const Params& params, const Work& work)
      : rows_(uniform(work.rows)),
        first_key_(uniform(work.row + work.diagonal - params.keys_behind - work.band_begin)) {
    const int rest = first_key_ & (kStripTokens - 1);
    lacking_ = rest + params.keys_behind + params.keys_ahead > kSlidingReach ? rest : 0;
  }

  [[nodiscard]] FOVEAL_DEVICE int count() const { return ceil_div(lacking_ + rows_, kStripTokens); }

  /// Counted from the item's first.
  [[nodiscard]] FOVEAL_DEVICE Interval tokens(int strip) const {
    const int begin = strip * kStripTokens - lacking_;
    return {greater(begin, 0), lesser(begin + kStripTokens, rows_)};
  }

  /// Counted from the tile's first.
  [[nodiscard]] FOVEAL_DEVICE int first_key(int strip) const {
    return clamped(first_key_ + tokens(strip).begin, 0, kTileRows - kStripKeys) & -kKeyStep;
  }

 private:
  int rows_;
  int first_key_;  // Of the first query's window. It can lie before the document, and the tile.
  int lacking_;    // The tokens that the first strip lacks.
};

FOVEAL_DEVICE void load_queries(const Params& params) {
  prefetch_map(params.q);
  u32 use = 0;
  each_item(kShared.queue, [&](u32, const Work& work) {
    const Strips strips(params, work);
#pragma unroll 1
    for (int strip = 0; strip < strips.count(); ++strip, ++use) {
      kShared.queue.report_progress(strips.count() - strip, strips.count());
      const Origin origin{work.batch, work.row + strips.tokens(strip).begin, work.head};
      kShared.q.wait_empty(use);
      kShared.q.fill(use, params.q, origin, kWarpgroupRows);
    }
  });
}

FOVEAL_DEVICE void load_keys(const Params& params, const auto& pipe, const TensorMap& map) {
  prefetch_map(map);
  each_item(kShared.queue, [&](u32 item, const Work& work) {
    pipe.wait_empty(item);
    pipe.fill(item, map, {work.batch, work.band_begin, work.kv_head},
              work.streamed_padding - work.band_begin);
  });
}

using Scores = Accumulator<kStripKeys>;

/// `columns` are those of the thread's that the row sees.
FOVEAL_DEVICE void hide_others(Scores& scores, int half, Interval columns) {
  const u32 visible[] = {column_bits(columns, 0), column_bits(columns, 32)};
  FOVEAL_UNROLL
  for (int i = 0; i < Scores::kPerRow; ++i) {
    if ((visible[i / 32] & 1U << i % 32) == 0) scores.at(half, i) = -infinity();
  }
}

/// One strip. `own` is an item in which its tokens are those of this warpgroup's rows.
FOVEAL_DEVICE void attend(const Params& params, const Work& own, u32 item, u32 use, int first_key) {
  const u32 skipped = first_key * 128;
  Scores scores;
  Interval keys[2];
  load_intervals(params, own, keys);
  multiply_transposed(scores, kShared.q.acquire(use),
                      decltype(Layout::k)::Stage{kShared.k.tile(item).offset + skipped});
  for (Interval& row : keys) row = own_columns(params, row, own.band_begin + first_key);
  await<0>(scores);
  kShared.q.release(use);

  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) hide_others(scores, half, keys[half]);
  Softmax softmax;
  softmax.start(scores, params.scale2, PingPong(0));
  Operand<kStripKeys> weights;
  weights.round_from(scores);

  Accumulator<kDimV> out;
  const decltype(Layout::v)::Stage values{kShared.v.tile(item).offset + skipped};
  multiply_add<false>(out, weights, values);
  Epilogue epilogue(params);
  epilogue.write_statistics(own, softmax);
  await<0>(out);
  epilogue.write_output(own, out);
}

FOVEAL_DEVICE void run_math(const Params& params, int warpgroup) {
  u32 use = warpgroup;
  int strip = warpgroup;
  each_item(kShared.queue, [&](u32 item, const Work& work) {
    const Strips strips(params, work);
    kShared.k.wait_full(item);
    kShared.v.wait_full(item);
#pragma unroll 1
    for (; strip < strips.count(); strip += kWarpgroups, use += kWarpgroups) {
      const Interval tokens = strips.tokens(strip);
      Work own = work;
      own.row += tokens.begin - warpgroup * kStripTokens;
      own.rows = tokens.size() + warpgroup * kStripTokens;
      attend(params, own, item, use, strips.first_key(strip));
    }
    strip -= strips.count();
    kShared.k.release(item);
    kShared.v.release(item);
  });
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, 1) void foveal_forward(
    const __grid_constant__ Params params) {
  run_roles<Layout>(
      params, [&] { kShared.queue.schedule(params); }, [&] { load_queries(params); },
      [&] { load_keys(params, kShared.k, params.k); },
      [&] { load_keys(params, kShared.v, params.v); },
      [&](int warpgroup) { run_math(params, warpgroup); });
}

}  // namespace foveal::gpu::hopper
