// dv = P^T dO and dk = scale * dS^T Q, with keys resident. Scores are computed transposed, so that
// P^T and dS^T are produced in the registers from which the tensor cores read them.
#include "gpu/hopper/passes/fused_dq.cuh"
#include "gpu/hopper/passes/staged_keys.cuh"

namespace foveal::gpu::hopper {
namespace {

/// Each ping-pong turn adds one tile to dv and dk, and issues the next tile's scores and dP.
class Math {
 public:
  FOVEAL_DEVICE Math(const Params& params, int warpgroup)
      : params_(params),
        upper_(warpgroup == 1),
        ping_pong_(in_turn_order(warpgroup)),
        k_(shared_.k.copy(warpgroup)),
        v_(shared_.v.copy(warpgroup)),
        dq_(params, warpgroup) {}

  FOVEAL_DEVICE void run() {
    if (keeps_turn()) ping_pong_.wait();
    each_item(shared_.queue, [&](u32 item, const Work& work) {
      QueryWalk walk(params_, work);
      options_.open(work);
      if constexpr (kHalvesSkip) {
        walk.shorten(walk.unseen(work, upper_, false));
#pragma unroll 1
        for (int left = walk.unseen(work, upper_, true); left > 0; --left, walk.advance()) skip();
      }
      writer_.open(params_, work);
      dk_.clear();
      dv_.clear();
      k_.open(item);
      v_.open(item);
      if constexpr (kMakesDq) dq_.open(item);
      advance<false>(item, work, walk);
      while (walk.left() > 0) advance<true>(item, work, walk);

      ping_pong_.wait();
      if (kMakesDq && !keeps_turn()) ping_pong_.signal();
      start_gradients<true>(item, walk);
      if (!kMakesDq || keeps_turn()) ping_pong_.signal();
      if constexpr (kMakesDq) dq_.send();
      finish_dv<1>();
      finish_dk<0>();
      if constexpr (kMakesDq) {
        if (keeps_turn()) catch_up(item);
      }
      store(work);
      if constexpr (kHalvesSkip) {
#pragma unroll 1
        for (int left = walk.unseen(work, upper_, false); left > 0; --left) skip();
      }
    });
    if constexpr (kTiling.stages_keys()) wait_stored();  // TMA may still read shared memory.
  }

 private:
  using Scores = Accumulator<kTileRows>;

  /// The lagging warpgroup's turn for an item's last dq lasts until it has started the next item.
  [[nodiscard]] FOVEAL_DEVICE bool keeps_turn() const { return kMakesDq && dq_.lags(); }

  FOVEAL_DEVICE void skip() {
    ping_pong_.pass();
    shared_.q.skip(step_);
    shared_.dout.skip(step_);
    ++step_;
  }

  /// Each wait inside the turn frees the registers of the next GEMM, and leaves one running.
  template <bool kPending>
  FOVEAL_DEVICE void advance(u32 item, const Work& work, QueryWalk& walk) {
    Scores scores;
    Scores dp;
    options_.fetch_bias(walk.row(), walk.head());
    if (kPending || !keeps_turn()) ping_pong_.wait();
    if constexpr (kPending) start_gradients<false>(item, walk);
    if constexpr (kPending) finish_dv<1>();
    k_.multiply(scores, item, shared_.q.acquire(step_));
    if constexpr (kPending) finish_dk<1>();
    v_.multiply(dp, item, shared_.dout.acquire(step_));
    ping_pong_.signal();
    if constexpr (!kPending) {
      options_.started(work);
      k_.started(item);
      v_.started(item);
    }

    const auto select = [&] {
      options_.select(work, walk.tile(), step_, walk.head(), walk.listed());
    };
    if constexpr (kListsTiles) select();  // It needs the registers that the statistics take.
    TileStatistics queries(shared_.statistics(step_));
    if constexpr (!kListsTiles) select();
    await<1>(scores);
    if constexpr (!kMakesDq) k_.used(item, walk.left() == 1);
    differentiate(queries, scores, dp, item, walk);
    if constexpr (kMakesDq) {
      if constexpr (kTiling.stages_keys() && !kPending) wait_stored();
      dq_.share(ds_, step_);
      // A fence is slow, so one serves both this tile's dS and the dq that was staged in the turn.
      if constexpr (kPending) {
        dq_.send();
      } else {
        fence_async_proxy();
      }
      dq_.expect(walk.place());
    }
    walk.advance();
    ++step_;
  }

  FOVEAL_DEVICE void differentiate(TileStatistics& queries, Scores& scores, Scores& dp, u32 item,
                                   const QueryWalk& walk) {
    options_.prepare(scores, queries);
    shared_.dout.hold_back_waits(step_);
    await<0>(dp);
    v_.used(item, walk.left() == 1);
    options_.differentiate(scores, dp, queries);
    ds_.round_from(dp);
    p_.round_from(scores);
  }

  /// Issues the gradients' GEMMs for tile step_ - 1. finish_dv() and finish_dk() wait for them.
  template <bool kEndsItem>
  FOVEAL_DEVICE void start_gradients(u32 item, const QueryWalk& walk) {
    Accumulator<kDqColumns> dq;
    if constexpr (kMakesDq) dq_.start(dq, item, step_ - 1);
    multiply_add(dv_, p_, shared_.dout.tile(step_ - 1));
    // Here the stores overlap a GEMM, and do not lengthen the softmax.
    writer_.store(params_, walk.previous_tile(), walk.previous_head(), ds_);
    multiply_add(dk_, ds_, shared_.q.tile(step_ - 1));
    if constexpr (kMakesDq) {
      wait_stored();
      await<2>(dq);
      if constexpr (kEndsItem) dq_.close(item, !dq_.lags());
      dq_.stage(dq);
    }
  }

  template <int kLaterGemms>
  FOVEAL_DEVICE void finish_dv() {
    await<kLaterGemms>(dv_);
    shared_.dout.release(step_ - 1);
  }

  template <int kLaterGemms>
  FOVEAL_DEVICE void finish_dk() {
    await<kLaterGemms>(dk_);
    shared_.q.release(step_ - 1);
  }

  /// The lagging warpgroup's dq of the item's last tile. The other lets it start at once, since the
  /// next item's K can be loaded only afterwards.
  FOVEAL_DEVICE void catch_up(u32 item) {
    Accumulator<kDqColumns> dq;
    ping_pong_.wait();
    dq_.catch_up();
    dq_.start(dq, item, step_);
    wait_stored();
    await<0>(dq);
    dq_.close(item, true);
    dq_.stage(dq);
    dq_.send();
  }

  FOVEAL_DEVICE void store(const Work& work) {
    if constexpr (kTiling.stages_keys()) {
      if (const StagedKeys staged(params_, work, dq_.next_stage(step_)); staged.possible()) {
        staged.write(dk_, dv_);
        dq_.wait_added();
        return staged.send();
      }
    }
    store_keys<true>(params_, work, dv_);
    store_keys<false>(params_, work, dk_);
    if constexpr (kMakesDq) dq_.wait_added();
  }

  const Layout shared_{};
  const Params& params_;
  const bool upper_;  // Whether it has the upper half of an item's keys.
  const PingPong ping_pong_;
  Resident<decltype(Layout::k), kDim, kTiling.score_operand_in_registers> k_;
  Resident<decltype(Layout::v), kDimV, kTiling.value_operand_in_registers> v_;
  FusedDq dq_;
  DsWriter writer_;
  TileScores options_{params_, shared_.options};
  u32 step_ = 0;  // The streamed tile whose scores come next, counted over all items.
  Operand<kTileRows> p_;
  Operand<kTileRows> ds_;
  Accumulator<kDim> dk_;
  Accumulator<kDimV> dv_;
};

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, kTiling.blocks_per_sm()) void foveal_key_gradient(
    const __grid_constant__ Params params) {
  constexpr Layout shared{};
  run_roles<Layout>(
      params, [&] { shared.queue.schedule(params); }, [&] { load_residents(params); },
      [&] { stream_queries<true, Layout, kMakesDq>(params, shared.q, params.q); },
      [&] {
        if constexpr (kMakesDq) {
          shared.upkeep.run(params);
        } else {
          stream_queries<false, Layout>(params, shared.dout, params.dout);
        }
      },
      [&](int warpgroup) { Math(params, warpgroup).run(); });
}

}  // namespace foveal::gpu::hopper
