// out = softmax(Q K^T) V, with queries resident.
#include "gpu/hopper/passes/epilogue.cuh"
#include "gpu/hopper/passes/fp8_math.cuh"
#include "gpu/hopper/pipeline/resident_queries.cuh"
#include "gpu/hopper/pipeline/warp_gemm.cuh"

namespace foveal::gpu::hopper {
namespace {

/// Whether a warp may first try a tile's softmax without its maximum. A bias or ALiBi can raise the
/// logits too far for that. The warp keeps Q until the try has succeeded, which delays the load of
/// the next item's Q. That must be hidden: by Q in registers, a second stage or a third warpgroup.
constexpr bool kSpeculates =
    !kOptions.adds() && !kOptions.raw && !kOptions.fp8 && !kGathers && !kOptions.ring &&
    kTiling.ping_pong != Section::exponentials &&
    (kTiling.score_operand_in_registers || kTiling.resident_stages > 1 || kWarpgroups > 2);

/// Whether a warpgroup skips an item's last tiles if its own rows see nothing of them. That pays
/// where a block is much taller than a tile is wide, and the GEMMs take most of the time.
constexpr bool kEndsEarly =
    kTiling.block_rows() >= 3 * kTileRows && kDim >= 128 && !kOptions.ring && !kListsTiles;
static_assert(!kEndsEarly || kTiling.ping_pong == Section::gemms);

template <bool kTransposed>
struct Values : TilePipeline<kTileRows, kDimV, kTiling.value_stages> {
  using TilePipeline::TilePipeline;
};

template <>
struct Values<true> : ValuePipeline {
  using ValuePipeline::ValuePipeline;
};

struct Layout {
  FOVEAL_DEVICE constexpr Layout() {}

  Arena arena{kTiling.shared_bytes()};
  WorkQueue queue{arena};
  TilePipeline<kWarpgroupRows, kKeyColumns, kTiling.resident_stages, kWarpgroups> q{arena};
  TilePipeline<kTileRows, kKeyColumns, kTiling.score_stages> k{arena};
  Values<kFp8Values> v{arena};
  OptionBuffers options{arena};
  u32 failure = arena.take(kSpeculates ? 1 : 0);

  FOVEAL_DEVICE void init() const {
    queue.init();
    q.init(4);
    k.init(kMathWarps, kLoaderArrivals);
    v.init(kMathWarps, kLoaderArrivals);
    if constexpr (kSpeculates) has_failed() = false;
  }

  /// Once a warp's speculation has failed, the block starts no more, which bounds the cost. Results
  /// do not depend on when the other warps notice.
  [[nodiscard]] FOVEAL_DEVICE volatile bool& has_failed() const { return shared_at<bool>(failure); }
};

FOVEAL_DEVICE void load_residents(const Params& params) {
  constexpr Layout shared{};
  prefetch_map(params.q);
  each_item(shared.queue, [&](u32 item, const Work& work) {
    if constexpr (kTiling.resident_stages == 1 && !kTiling.score_operand_in_registers) {
      for (int w = 0; w < kWarpgroups; ++w)
        shared.q.prefetch(params.q, query_origin(params, work, w));
    }
#pragma unroll 1
    for (int w = 0; w < kWarpgroups; ++w) {
      load_queries(shared.q, params.q, item, w, query_origin(params, work, w));
    }
  });
}

/// Each ping-pong turn issues Q K^T of one tile and P V of the previous one, even where the two
/// belong to different items, so short documents do not drain the pipeline.
template <class Layout>
class Math {
 public:
  FOVEAL_DEVICE Math(const Params& params, int warpgroup)
      : params_(params), ping_pong_(warpgroup), q_(shared_.q.copy(warpgroup)) {}

  FOVEAL_DEVICE void run() {
    tiles_ = shared_.queue.await(item_);
    while (tiles_ != 0) {
      out_.clear();
      first_tile_alone();
      int unseen = 0;
      while (true) {
        if constexpr (kSpeculates) {
          trusts_ = __all_sync(kAllLanes, params_.max_logit == nullptr && !shared_.has_failed() &&
                                              softmax_.is_settled());
        }
        for (int tile = 1; tile < tiles_; ++tile) next_tile(tile);
        if constexpr (kSpeculates) q_.used(item_, true);
        if constexpr (kEndsEarly) unseen = uniform(shared_.queue[item_].tiles) - tiles_;
        epilogue_.write_statistics(shared_.queue[item_], softmax_, top_dots_);
        ++item_;
        if (unseen > 0 || (tiles_ = shared_.queue.await(item_)) == 0) break;
        first_tile_of_item();
      }
      ping_pong_.wait();
      start_values();
      ping_pong_.signal();
      finish_values();
      store_output();
      if (unseen == 0) return;
      skip(unseen);
    }
  }

 private:
  using Scores = Accumulator<kTileRows>;

  /// Every warpgroup takes one turn for each tile, and one more when the queue is empty. This one
  /// has used the first skipped tile's turn for its last P V.
  FOVEAL_DEVICE void skip(int tiles) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, ++step_) {
      if (tile > 0) ping_pong_.pass();
      shared_.k.skip(step_);
      shared_.v.skip(step_);
    }
    tiles_ = shared_.queue.await(item_);
    if (tiles_ == 0) ping_pong_.pass();
  }

  /// How many of the item's tiles to compute: up to the last that the warpgroup's rows see, and at
  /// least one.
  [[nodiscard]] FOVEAL_DEVICE int own_tiles(const Work& work) const {
    const int tokens = kWarpgroupRows >> params_.fold_log2;
    const int first = static_cast<int>(warp_first_row() / kWarpgroupRows) * tokens;
    const int keys = greater(work.row + first + tokens + work.diagonal - work.band_begin, 0);
    const int tiles = params_.causal ? work.kept_tiles + ceil_div(keys, kTileRows) : tiles_;
    return uniform(first < work.rows ? clamped(tiles, 1, tiles_) : 1);
  }

  /// With no P V of an earlier item to issue beside it.
  FOVEAL_DEVICE void first_tile_alone() {
    Scores scores;
    float rescale[2];
    open_item();
    start_scores(scores);
    ping_pong_.signal();
    weigh<true, 0>(scores, 0, rescale);
    weights_.round_from(scores);
    ++step_;
  }

  FOVEAL_DEVICE void next_tile(int tile) {
    Scores scores;
    float rescale[2];
    start_scores(scores);
    start_values();
    ping_pong_.signal();
    const bool moved = weigh<false, 1>(scores, tile, rescale);
    finish_values();
    if (moved) out_.each([&](float& sum, int half, int) { sum *= rescale[half]; });
    weights_.round_from(scores);
    ++step_;
  }

  FOVEAL_DEVICE void first_tile_of_item() {
    Scores scores;
    float rescale[2];
    open_item();
    start_scores(scores);
    start_values();
    ping_pong_.signal();
    weigh<true, 1>(scores, 0, rescale);
    finish_values();
    weights_.round_from(scores);
    // Or ptxas starts on the output before it has freed the scores' registers.
    if constexpr (kWarpgroups == 4) shared_.queue.await(item_);
    store_output();
    out_.clear();
    ++step_;
  }

  FOVEAL_DEVICE void open_item() {
    const Work& work = shared_.queue[item_];
    options_.open(work);
    options_.fetch_bias(options_.upcoming(work, 0));
    q_.open(item_);
  }

  /// Waits for this warpgroup's ping-pong turn, and issues Q K^T.
  FOVEAL_DEVICE void start_scores(Scores& scores) {
    const auto k = shared_.k.acquire(step_);
    ping_pong_.wait();
    q_.multiply(scores, item_, k);
  }

  FOVEAL_DEVICE void start_values() { multiply_add(out_, weights_, shared_.v.acquire(step_ - 1)); }

  FOVEAL_DEVICE void finish_values() {
    await<0>(out_);
    shared_.v.release(step_ - 1);
  }

  template <bool kFirst, int kLaterGemms>
  FOVEAL_DEVICE bool weigh(Scores& scores, int tile, float (&rescale)[2]) {
    const Work& work = shared_.queue[item_];
    if constexpr (kFirst) {
      q_.started(item_);
      options_.started(work);
      if constexpr (kEndsEarly) tiles_ = own_tiles(work);
    }
    options_.select(work, tile, step_);
    await<kLaterGemms>(scores);
    if constexpr (kFirst || !kSpeculates) shared_.k.release(step_);
    if constexpr (!kSpeculates) q_.used(item_, tile == tiles_ - 1);
    const int next = options_.upcoming(work, tile + 1);
    if constexpr (kOptions.raw) {
      if constexpr (kFirst) top_dots_[0] = top_dots_[1] = -infinity();
      options_.raise_to_dots(scores, top_dots_);
    }
    options_.to_logits(scores);
    if (tile + 1 < tiles_) options_.fetch_bias(next);
    if constexpr (kFirst) softmax_.start(scores, options_.scale2(), ping_pong_);
    const bool moved = !kFirst && extend(scores, rescale);
    options_.drop(scores);
    if constexpr (kFirst) softmax_.demand_weights();
    ping_pong_.signal(Section::exponentials);
    return moved;
  }

  FOVEAL_DEVICE bool extend(Scores& scores, float (&rescale)[2]) {
    if constexpr (!kSpeculates) {
      return softmax_.extend(scores, options_.scale2(), rescale, ping_pong_);
    } else {
      const bool moved =
          softmax_.extend(scores, options_.scale2(), rescale, ping_pong_, trusts_, [&] {
            multiply_in_warp(scores, q_, item_, shared_.k.tile(step_));
            options_.to_logits(scores);
            shared_.has_failed() = true;
          });
      shared_.k.release(step_);
      return moved;
    }
  }

  FOVEAL_DEVICE void store_output() {
    epilogue_.write_output(shared_.queue[item_ - 1], out_);
    shared_.queue.release(item_ - 1);
  }

  const Layout shared_{};
  const Params& params_;
  const PingPong ping_pong_;
  Resident<decltype(Layout::q), kKeyColumns, kTiling.score_operand_in_registers> q_;
  TileScores options_{params_, shared_.options};
  u32 item_ = 0;
  u32 step_ = 0;  // The streamed tile whose scores come next, counted over all items.
  int tiles_ = 0;
  Softmax softmax_;
  bool trusts_ = false;  // Whether the item's softmax still speculates.
  float top_dots_[2];    // For Options::raw.
  Operand<kTileRows> weights_;
  Accumulator<kDimV> out_;
  Epilogue epilogue_{params_};
};

template <class Layout>
FOVEAL_DEVICE void run_math(const Params& params, int warpgroup) {
  if constexpr (kFp8Values) {
    Fp8Math<Layout>(params, warpgroup).run();
  } else {
    Math<Layout>(params, warpgroup).run();
  }
}

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks_per_sm()) void foveal_forward(
    const __grid_constant__ Params params) {
  constexpr Layout shared{};
  run_roles<Layout>(
      params, [&] { shared.queue.schedule(params); }, [&] { load_residents(params); },
      [&] { stream_keys<true, Layout>(params, shared.k, params.k); },
      [&] { stream_keys<false, Layout>(params, shared.v, params.v); },
      [&](int warpgroup) { run_math<Layout>(params, warpgroup); });
}

}  // namespace foveal::gpu::hopper
