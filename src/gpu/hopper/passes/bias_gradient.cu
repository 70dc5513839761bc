// dbias = P * (dO V^T - delta), summed over the axes along which the bias is broadcast.
//
// Each term of a tile (see common/bias_terms.cuh) is a work item that streams all four operands.
#include "gpu/common/bias_terms.cuh"
#include "gpu/hopper/pipeline/resident_queries.cuh"

namespace foveal::gpu::hopper {
namespace {

// What an item's `tiles` means here.
constexpr int kEnd = 0;
constexpr int kTerm = 1;
constexpr int kStore = 2;

constexpr int kBlockRows = kTiling.block_rows();
static_assert(kBlockRows == BiasPlan::kBlockRows && kMathWarps == BiasPlan::kKeySums);

/// Wide operands do not fit shared memory together, so they pass through it a panel at a time.
constexpr int kScoreColumns = kDim > 256 ? kPanelColumns : kDim;
constexpr int kValueColumns = kDim > 256 ? kPanelColumns : kDimV;
constexpr int kScorePieces = kDim / kScoreColumns;
constexpr int kValuePieces = kDimV / kValueColumns;

struct Layout {
  FOVEAL_DEVICE constexpr Layout() {}

  Arena arena;
  WorkQueue queue{arena};
  TilePipeline<kWarpgroupRows, kScoreColumns, kTiling.score_stages, kWarpgroups> q{arena};
  TilePipeline<kTileRows, kScoreColumns, kTiling.score_stages> k{arena};
  TilePipeline<kWarpgroupRows, kValueColumns, kTiling.value_stages, kWarpgroups> dout{arena};
  TilePipeline<kTileRows, kValueColumns, kTiling.value_stages> v{arena};
  OptionBuffers options{arena};

  FOVEAL_DEVICE void init() const {
    queue.init();
    q.init(4);
    dout.init(4);
    k.init(kMathWarps);
    v.init(kMathWarps);
  }
};

/// The scheduler warp: draws tiles, and posts those of their terms in which a query may see a key.
class Scheduler {
 public:
  FOVEAL_DEVICE explicit Scheduler(const Params& params) : params_(params), tiles_(params) {}

  FOVEAL_DEVICE void run() {
    for (u32 number = blockIdx.x;; number = WorkQueue::draw(params_.bias_plan.drawn)) {
      const BiasTerm tile = tiles_.tile(number);
      if (!tiles_.exists(tile)) break;
      post_terms(tile);
      post(kStore, tile);
    }
    post(kEnd, {});
  }

 private:
  FOVEAL_DEVICE void post_terms(BiasTerm tile) {
#pragma unroll 1
    for (int first = 0; first < tiles_.steps(); first += 32) {
      const int mine = first + lane_index();
      const Cover cover =
          mine < tiles_.steps() ? tiles_.cover(tiles_.term(tile, mine)) : Cover::none;
      for (u32 lanes = __ballot_sync(kAllLanes, cover != Cover::none); lanes != 0;
           lanes &= lanes - 1) {
        const int lane = __ffs(static_cast<int>(lanes)) - 1;
        const int its_cover = __shfl_sync(kAllLanes, static_cast<int>(cover), lane);
#pragma unroll 1
        for (BiasTerm term = tiles_.term(tile, first + lane); term.head <= tiles_.last_head(tile);
             ++term.head) {
          post(kTerm, term, static_cast<Cover>(its_cover));
        }
      }
    }
  }

  FOVEAL_DEVICE void post(int kind, BiasTerm term, Cover cover = Cover::none) {
    Work& work = shared_.queue.reserve(item_);
    if (lane_index() == 0) {
      work.tiles = kind;
      term.describe(params_.shape, cover, work);
    }
    shared_.queue.post(item_++);
  }

  const Layout shared_{};
  const Params& params_;
  const BiasTiles<kTileRows> tiles_;
  u32 item_ = 0;
};

/// A loader warp's main loop. Padding need not be zeroed, as no GEMM follows the mask.
template <bool kLeads, class QueryPipeline, class KeyPipeline>
FOVEAL_DEVICE void stream_operands(const Params& params, const QueryPipeline& queries,
                                   const TensorMap& query_map, const KeyPipeline& keys,
                                   const TensorMap& key_map) {
  constexpr Layout shared{};
  constexpr int kPieces = kLeads ? kScorePieces : kValuePieces;
  u32 step = 0;
  each_item(shared.queue, [&](u32, const Work& work) {
    if (work.tiles != kTerm) return;
    if constexpr (kLeads) shared.options.fill(params, work, step, work.band_begin);
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      const u32 use = step * kPieces + piece;
      const int column = piece * kPanelColumns;
#pragma unroll 1
      for (int w = 0; w < kWarpgroups; ++w) {
        Origin origin = query_origin(params, work, w);
        origin.column = column;
        load_queries(queries, query_map, use, w, origin);
      }
      keys.wait_empty(use);
      keys.fill(use, key_map, {work.batch, work.band_begin, work.kv_head, column}, kTileRows);
    }
    ++step;
  });
}

class Math {
 public:
  FOVEAL_DEVICE Math(const Params& params, int warpgroup)
      : params_(params), warpgroup_(warpgroup) {}

  FOVEAL_DEVICE void run() {
    const float start = *params_.bias_plan.faulty != 0 ? not_a_number() : 0.0F;
    const WorkQueue& queue = shared_.queue;
    for (u32 item = 0; queue.await(item) != kEnd; queue.release(item++)) {
      sum_.each([&](float& x, int, int) { x = start; });
      if (queue.await(item) == kTerm) {
        options_.open(queue[item]);
        options_.fetch_bias(queue[item].band_begin);
      }
      for (; queue.await(item) == kTerm; queue.release(item++)) add_term(queue[item]);
      if (params_.bias_plan.key_sums != nullptr) {
        store_key_sums(queue[item]);
      } else if constexpr (kOptions.ring) {
        add_ring_step(queue[item]);
      } else {
        store(queue[item]);
      }
    }
  }

 private:
  /// Starts acc = queries * keys^T. Returns the use of the last piece, which it has not released.
  template <int kPieces>
  FOVEAL_DEVICE u32 multiply(Accumulator<kTileRows>& acc, const auto& queries,
                             const auto& keys) const {
    u32 use = step_ * kPieces;
    multiply_transposed(acc, queries.acquire(use), keys.acquire(use));
    FOVEAL_UNROLL
    for (int piece = 1; piece < kPieces; ++piece, ++use) {
      multiply_transposed<true>(acc, queries.acquire(use + 1), keys.acquire(use + 1));
      wait_gemms<1>();
      queries.release(use);
      keys.release(use);
    }
    return use;
  }

  FOVEAL_DEVICE void add_term(const Work& work) {
    Accumulator<kTileRows> scores;
    Accumulator<kTileRows> dp;
    const auto q = shared_.q.copy(warpgroup_);
    const auto dout = shared_.dout.copy(warpgroup_);
    const QueryPair queries{{stored_statistics(params_, {params_, work, 0}),
                             stored_statistics(params_, {params_, work, 1})}};
    options_.open(work);
    const u32 last_scores = multiply<kScorePieces>(scores, q, shared_.k);
    const u32 last_values = multiply<kValuePieces>(dp, dout, shared_.v);
    await<1>(scores);
    q.release(last_scores);
    shared_.k.release(last_scores);
    options_.started(work);
    options_.select(work, 0, step_);
    options_.prepare(scores, queries);
    shared_.v.hold_back_waits(last_values);

    await<0>(dp);
    dout.release(last_values);
    shared_.v.release(last_values);
    ++step_;
    options_.differentiate(scores, dp, queries);
    options_.zero_hidden(dp);
    sum_.each([&](float& x, int half, int i) { x += dp.at(half, i); });
  }

  FOVEAL_DEVICE void store(const Work& work) {
    const BiasView& view = params_.dbias;
    const int keys = params_.shape.k_rows - work.band_begin;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const QueryRow query(params_, work, half);
      const i64 first = view.offset(query.batch, query.head, query.row, work.band_begin);
      if (kOptions.bias_bytes() == 2 && params_.bias_plan.aligned) {
        store_row(sum_, half, 1.0F, static_cast<Element*>(view.data) + first, keys, query.real);
        continue;
      }
      const int limit = query.real ? keys - thread_column() : 0;
      i64 place = first + thread_column() * view.key_stride;
      FOVEAL_UNROLL
      for (int i = 0; i < Accumulator<kTileRows>::kPerRow; ++i) {
        if (column_step(i) < limit) {
          store_value(view.data, place, kOptions.bias_bytes() == 4, sum_.at(half, i));
        }
        place += (i % 2 == 0 ? 1 : 7) * view.key_stride;
      }
    }
  }

  FOVEAL_DEVICE void add_ring_step(const Work& work) {
    const BiasView& view = params_.dbias;
    const QueryRow queries[2] = {{params_, work, 0}, {params_, work, 1}};
    const int first = work.band_begin + thread_column();
    sum_.each([&](float x, int half, int i) {
      const QueryRow& query = queries[half];
      const int key = global_key(params_, first + column_step(i));
      if (!query.real || key == kNoRow) return;
      atomicAdd(
          static_cast<float*>(view.data) + view.offset(query.batch, query.head, query.row, key), x);
    });
  }

  /// Each warp leaves the sum of its own rows.
  FOVEAL_DEVICE void store_key_sums(const Work& work) {
    const int first = work.band_begin + thread_column();
    const int limit = lane_index() < 4 ? params_.shape.k_rows - first : 0;
    float* sums = params_.bias_plan.key_sums + first +
                  BiasPlan::key_sums_row(params_.shape, work.batch, work.head, warp_index() - 4);
    FOVEAL_UNROLL
    for (int i = 0; i < Accumulator<kTileRows>::kPerRow; ++i) {
      const float sum = sum_over_lanes(sum_.at(0, i) + sum_.at(1, i), 4, 32);
      if (column_step(i) < limit) sums[column_step(i)] = sum;
    }
  }

  const Layout shared_{};
  const Params& params_;
  const int warpgroup_;
  TileScores options_{params_, shared_.options};
  u32 step_ = 0;  // The next term, counted over all tiles.
  Accumulator<kTileRows> sum_;
};

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, 1) void foveal_bias_gradient(
    const __grid_constant__ Params params) {
  constexpr Layout shared{};
  run_roles<Layout>(
      params, [&] { Scheduler(params).run(); },
      [&] { each_item(shared.queue, [](u32, const Work&) {}); },
      [&] { stream_operands<true>(params, shared.q, params.q, shared.k, params.k); },
      [&] { stream_operands<false>(params, shared.dout, params.dout, shared.v, params.v); },
      [&](int warpgroup) { Math(params, warpgroup).run(); });
}

}  // namespace foveal::gpu::hopper
