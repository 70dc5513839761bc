// dq = scale * dS K, with queries resident. With P = exp(scale * Q K^T - lse):
// dS = P * (dO V^T - delta).
#include "gpu/common/statistics.cuh"
#include "gpu/hopper/passes/bias_band.cuh"
#include "gpu/hopper/passes/precise_dq.cuh"

namespace foveal::gpu::hopper {
namespace {

constexpr bool kWritesStatistics = kTiling.writes_statistics();
/// Q and dO arrive only once the previous item is done with their buffers. So an item waits for
/// each just before its first GEMM, and forms its statistics while those run.
constexpr bool kOpensLate = kWritesStatistics && !kTiling.value_operand_in_registers;
constexpr int kColumns = kTiling.launch_columns();
using Means = MeanKeys<Accumulator<kColumns>>;

struct Layout {
  FOVEAL_DEVICE constexpr Layout() {}

  Arena arena{kTiling.shared_bytes()};
  WorkQueue queue{arena};
  TilePipeline<kWarpgroupRows, kDim, kTiling.resident_stages, kWarpgroups> q{arena};
  TilePipeline<kWarpgroupRows, kDimV, kTiling.resident_stages, kWarpgroups> dout{arena};
  TilePipeline<kWarpgroupRows, kDimV, kTiling.resident_stages, kWarpgroups> out{arena,
                                                                                kWritesStatistics};
  TilePipeline<kTileRows, kDim, kTiling.score_stages> k{arena};
  TilePipeline<kTileRows, kDimV, kTiling.value_stages> v{arena};
  OptionBuffers options{arena};

  FOVEAL_DEVICE void init() const {
    queue.init();
    q.init(4);
    dout.init(4);
    out.init(4);
    k.init(kMathWarps, kLoaderArrivals);
    v.init(kMathWarps, kLoaderArrivals);
  }
};

FOVEAL_DEVICE void load_residents(const Params& params) {
  constexpr Layout shared{};
  prefetch_map(params.q);
  prefetch_map(params.dout);
  if constexpr (kWritesStatistics) prefetch_map(params.out);
  each_item(shared.queue, [&](u32 item, const Work& work) {
#pragma unroll 1
    for (int w = 0; w < kWarpgroups; ++w) {
      const Origin origin = query_origin(params, work, w);
      if constexpr (!kTiling.score_operand_in_registers) shared.q.prefetch(params.q, origin);
      if constexpr (kTiling.value_operand_in_registers) {
        load_queries(shared.dout, params.dout, item, w, origin);
      } else {
        shared.dout.prefetch(params.dout, origin);
      }
      if constexpr (kWritesStatistics) load_queries(shared.out, params.out, item, w, origin);
      if constexpr (kTiling.score_operand_in_registers) {
        load_queries(shared.q, params.q, item, w, origin);
      }
    }
#pragma unroll 1
    for (int row = lane_index(); row < work.rows && kWritesStatistics; row += 32) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(
          params.lse.at<float>(work.batch, work.row + row, work.head)));
    }
    // Tiles that stay in shared memory come last: the previous item holds their buffers to its end.
#pragma unroll 1
    for (int w = 0; w < kWarpgroups; ++w) {
      const Origin origin = query_origin(params, work, w);
      if constexpr (!kTiling.score_operand_in_registers) {
        load_queries(shared.q, params.q, item, w, origin);
      }
      if constexpr (!kTiling.value_operand_in_registers) {
        load_queries(shared.dout, params.dout, item, w, origin);
      }
    }
  });
}

/// As in the forward, a ping-pong turn finishes one tile and starts the next, also across items.
class Math {
 public:
  FOVEAL_DEVICE Math(const Params& params, int warpgroup, Means::Aside& aside)
      : params_(params),
        aside_(aside),
        warpgroup_(warpgroup),
        ping_pong_(warpgroup),
        q_(shared_.q.copy(warpgroup)),
        dout_(shared_.dout.copy(warpgroup)) {}

  FOVEAL_DEVICE void run() {
    tiles_ = shared_.queue.await(item_);
    if (tiles_ == 0) return;
    clear_gradient();
    open_item();
    advance<false, false>(0);
    while (true) {
      for (int tile = 1; tile < tiles_; ++tile) advance<true, false>(tile);
      tiles_ = shared_.queue.await(++item_);
      if (tiles_ == 0) break;
      open_item();
      advance<true, true>(0);
    }
    ping_pong_.wait();
    start_gradient();
    ping_pong_.signal();
    if constexpr (kPrecise) await<1>(means_.sums);
    await<0>(dq_);
    store_gradient(excess_);
  }

 private:
  FOVEAL_DEVICE void open_item() {
    const Work& work = shared_.queue[item_];
    options_.open(work);
    options_.fetch_bias(options_.upcoming(work, 0));
    if constexpr (kOpensLate) return;
    take_statistics(work);
    if constexpr (!kWritesStatistics) dout_.open(item_);
    q_.open(item_);
  }

  FOVEAL_DEVICE void take_statistics(const Work& work) {
    const QueryRow queries[2] = {{params_, work, 0}, {params_, work, 1}};
    if constexpr (kWritesStatistics) {
      float lse[2];
      float dlse[2];
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const QueryRow& query = queries[half];
        lse[half] = query.real ? __ldg(query.in<float>(params_.lse)) : -infinity();
        const bool given = query.real && params_.dlse.data != nullptr;
        dlse[half] = given ? __ldg(query.in<float>(params_.dlse)) : 0.0F;
      }
      if constexpr (!kOpensLate) dout_.open(item_);
      float dots[2];
      dot_with_output(dots);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        queries_.rows[half] = row_statistics(lse[half], dots[half], dlse[half]);
        if (queries[half].real && thread_column() == 0)
          statistics_of(params_, queries[half]) = queries_.rows[half];
      }
    }
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (!kWritesStatistics)
        queries_.rows[half] = stored_statistics(params_, queries[half]);
      if constexpr (kPrecise) {
        earlier_excess_[half] = excess_[half];
        excess_[half] = first_excess(params_, queries[half], queries_.rows[half]);
      }
    }
  }

  FOVEAL_DEVICE void dot_with_output(float (&dots)[2]) const {
    const auto out = shared_.out.copy(warpgroup_).acquire(item_);
    float sums[4] = {};
    constexpr int kSteps = kOpensLate ? 2 : kDimV / 16;  // Beside the GEMMs, more would spill.
#pragma unroll kSteps
    for (int step = 0; step < kDimV / 16; ++step) {
      u32 x[4];
      u32 y[4];
      out.read(step, x);
      dout_.read(item_, step, y);
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) sums[j] = add_dot(sums[j], x[j], y[j]);
    }
    dots[0] = sum_over_lanes(sums[0] + sums[2], 1, 4);
    dots[1] = sum_over_lanes(sums[1] + sums[3], 1, 4);
  }

  /// Adds the previous tile to dq, if kPending, and computes this one's dS.
  template <bool kPending, bool kEndsItem>
  FOVEAL_DEVICE void advance(int tile) {
    constexpr bool kFirst = !kPending || kEndsItem;
    Accumulator<kTileRows> scores;
    Accumulator<kTileRows> dp;
    const Work& work = shared_.queue[item_];
    ping_pong_.wait();
    if constexpr (kPending) start_gradient();
    if constexpr (kPending && kPrecise) await<1>(means_.sums);  // Frees the registers of P.
    if constexpr (kOpensLate && kFirst) q_.open(item_);
    q_.multiply(scores, item_, shared_.k.acquire(step_));
    if constexpr (kPending) {  // Frees the registers of dS for dP.
      await<1>(dq_);
      shared_.k.release(step_ - 1);
    }
    if constexpr (kOpensLate && kFirst) dout_.open(item_);
    auto values = shared_.v.acquire(step_);
    // A lone stage's descriptors never change, so the compiler would keep them all in registers.
    if constexpr (kTiling.value_stages == 1) asm volatile("" : "+r"(values.offset));
    dout_.multiply(dp, item_, values);
    ping_pong_.signal();
    if constexpr (kFirst) {
      if constexpr (kOpensLate) take_statistics(work);
      q_.started(item_);
      options_.started(work);
      dout_.started(item_);
      // The statistics that were stored from it show that this tile has been read.
      if constexpr (kWritesStatistics) shared_.out.copy(warpgroup_).release(item_);
    }

    options_.select(work, tile, step_);
    const auto fetch_next_bias = [&, next = options_.upcoming(work, tile + 1)] {
      if (tile + 1 < tiles_) options_.fetch_bias(next);
    };
    await<1>(scores);
    q_.used(item_, tile == tiles_ - 1);
    options_.prepare(scores, queries_);
    if constexpr (!TileScores::kThroughCap) fetch_next_bias();
    shared_.v.hold_back_waits(step_);

    await<0>(dp);
    shared_.v.release(step_);
    dout_.used(item_, tile == tiles_ - 1);
    options_.differentiate(scores, dp, queries_, excess_);
    ds_.round_from(dp);
    if (kTiling.sums_bias(kOptions) && params_.bias_plan.band.given()) {
      options_.zero_hidden(dp);
      add_to_band(params_, work, tile, dp);
    }
    if constexpr (kPrecise) {
      p_.round_from(scores);
      add_row_sums(excess_, ds_);
    }
    if constexpr (TileScores::kThroughCap) fetch_next_bias();
    if constexpr (kEndsItem) {
      store_gradient(earlier_excess_);
      clear_gradient();
    }
    if constexpr (kPrecise) means_.reach(uniform(options_.first_key() - work.band_begin), aside_);
    ++step_;
  }

  FOVEAL_DEVICE void clear_gradient() {
    dq_.clear();
    if constexpr (kPrecise) means_.sums.clear();
  }

  /// Issues the GEMMs of tile step_ - 1. At head size 192, a second launch's last panel is whatever
  /// follows the tile, which reaches only columns that are not stored.
  FOVEAL_DEVICE void start_gradient() {
    const Tile<kTileRows, kColumns> keys{
        shared_.k.tile(step_ - 1).panel(first_dq_column(params_) / kPanelColumns).offset};
    if constexpr (kPrecise) multiply_add(means_.sums, p_, keys);
    multiply_add(dq_, ds_, keys);
  }

  FOVEAL_DEVICE void store_gradient(const float (&own_excess)[2]) {
    const Work& work = shared_.queue[item_ - 1];
    if constexpr (kPrecise) {
      means_.gather(aside_);
      store_corrected(params_, work, dq_, means_,
                      {sum_over_lanes(own_excess[0], 1, 4), sum_over_lanes(own_excess[1], 1, 4)},
                      first_dq_column(params_));
    } else {
      store_queries(params_, work, dq_, {{params_.scale, params_.scale}, {1, 1}});
    }
    shared_.queue.release(item_ - 1);
  }

  const Layout shared_{};
  const Params& params_;
  Means::Aside& aside_;
  const int warpgroup_;
  const PingPong ping_pong_;
  Resident<decltype(Layout::q), kDim, kTiling.score_operand_in_registers> q_;
  Resident<decltype(Layout::dout), kDimV, kTiling.value_operand_in_registers> dout_;
  TileScores options_{params_, shared_.options};
  u32 item_ = 0;
  u32 step_ = 0;  // The streamed tile whose scores come next, counted over all items.
  int tiles_ = 0;
  QueryPair queries_;
  Operand<kTileRows> ds_;
  Accumulator<kColumns> dq_;

  // For Pass::precise_dq.
  Operand<kTileRows> p_;
  Means means_;
  float excess_[2] = {};     // This thread's part of each row's,
  float earlier_excess_[2];  // and that of the previous item, until it is stored.
};

}  // namespace

extern "C" __global__ __launch_bounds__(
    kThreads,
    kTiling.blocks_per_sm()) void foveal_query_gradient(const __grid_constant__ Params params) {
  constexpr Layout shared{};
  run_roles<Layout>(
      params, [&] { shared.queue.schedule(params); }, [&] { load_residents(params); },
      [&] { stream_keys<true, Layout>(params, shared.k, params.k); },
      [&] { stream_keys<false, Layout>(params, shared.v, params.v); },
      [&](int warpgroup) {
        Means::Aside aside;
        Math(params, warpgroup, aside).run();
      });
}

}  // namespace foveal::gpu::hopper
