// The forward of a short window, in which a query meets all its keys at once.
//
// An item's keys are a single tile. Its queries are cut into strips of eight tokens in eight heads,
// which the math warpgroups take in turn. A strip multiplies only the part of the tile that it can
// see. Its softmax needs no rescaling, and no warpgroup waits for another.
#include "gpu/hopper/sliding/forward_producers.cuh"

namespace foveal::gpu::hopper {
namespace {

constexpr ForwardLayout kShared{};

/// A strip has little arithmetic to overlap its GEMMs with. So the previous strip's out is rounded
/// while Q K^T runs, and this strip's lse is written while P V runs.
class Math {
 public:
  FOVEAL_DEVICE Math(const Params& params, int warpgroup)
      : params_(params), results_(kShared.results(warpgroup)), use_(warpgroup) {}

  FOVEAL_DEVICE void run() {
    out_.clear();
    for (Own next = acquire(); next.tokens >= 0;) {
      const Own own = next;
      Scores scores;
      multiply_transposed(scores, kShared.q.tile(use_), keys_of(kShared.k, own));
      stage_output();
      kShared.q.hold_back_waits(use_);
      await<0>(scores);
      hide(scores, own);
      kShared.q.release(use_);
      Softmax softmax;
      softmax.start(scores, params_.scale2, PingPong(0));
      Operand<kStripKeys> weights;
      weights.round_from(scores);
      send_output();  // Its fence waits for any GEMM in flight, and here there is none.

      multiply_add<false>(out_, weights, keys_of(kShared.v, own));
      finish_rows(own, softmax);
      use_ += kWarpgroups;
      next = acquire();
      await<0>(out_);
      kShared.k.release_if(own.item, own.ends_item != 0);
      kShared.v.release_if(own.item, own.ends_item != 0);
    }
    stage_output();
    send_output();
    wait_stored();
  }

 private:
  using Scores = Accumulator<kStripKeys>;

  /// This thread's part of a QueryStrip.
  struct Own : StripPlace {
    float sink;
    u64 visible[2];
  };

  [[nodiscard]] FOVEAL_DEVICE Own acquire() const {
    kShared.q.wait_full(use_);
    const QueryStrip& strip = kShared.strip(use_);
    const u64* visible = strip.visible[warp_][lane_index() % 4];
    return {strip, strip.sinks[lane_index() / 4], {visible[0], visible[1]}};
  }

  template <class Pipeline>
  FOVEAL_DEVICE static typename Pipeline::Stage keys_of(const Pipeline& pipe, const Own& own) {
    return {pipe.tile(own.item).offset + own.first_key * 128};
  }

  FOVEAL_DEVICE static void hide(Scores& scores, const Own& own) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      FOVEAL_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i) {
        const auto word = static_cast<u32>(own.visible[half] >> i / 32 * 32);
        if ((word & 1U << i % 32) == 0) scores.at(half, i) = -infinity();
      }
    }
  }

  /// Writes lse, raises max_logit, and leaves what the output needs.
  FOVEAL_DEVICE void finish_rows(const Own& own, const Softmax& softmax) {
    due_ = {own.batch, own.row + 2 * warp_, own.head};
    due_tokens_ = own.tokens - 2 * warp_;
    const RowTotals totals[] = {softmax.finish(0, own.sink), softmax.finish(1, own.sink)};
    const int head = own.head + lane_index() / 4;
    const int half = lane_index() % 4;  // The first two lanes of a row each write one.
    if (half < lesser(due_tokens_, 2))
      *params_.lse.at<float>(due_.batch, due_.row + half, head) =
          half == 0 ? totals[0].lse : totals[1].lse;
    factors_[0] = totals[0].factor;
    factors_[1] = totals[1].factor;
    if (params_.max_logit == nullptr) return;
    float top = -infinity();
    FOVEAL_UNROLL
    for (int token = 0; token < 2; ++token) {
      if (token >= due_tokens_) continue;
      top = fmaxf(top, softmax.top(token));
      if (softmax.met_nan(token)) params_.max_logit[head] = not_a_number();
    }
    raise_max_logit(params_, head, top);
  }

  FOVEAL_DEVICE void stage_output() {
    out_.each([&](float& sum, int half, int) { sum *= factors_[half]; });
    Operand<kDimV> rounded;
    rounded.round_from(out_);
    wait_stored();
    FOVEAL_UNROLL
    for (int i = 0; i < kDimV / 16; ++i) results_.write(i, rounded.columns(i));
  }

  /// TMA stores each of the warp's two tokens that exists.
  FOVEAL_DEVICE void send_output() const {
    fence_async_proxy();
    __syncwarp();
    FOVEAL_UNROLL
    for (int token = 0; token < 2; ++token) {
      const u32 rows = results_.offset + (2 * warp_ + token) * kTileHeads * 128;
      store_box(rows, params_.out, {due_.batch, due_.row + token, due_.head}, token < due_tokens_);
    }
  }

  const Params& params_;
  const ForwardLayout::Results results_;
  const int warp_ = warp_index() & 3;
  u32 use_;
  Accumulator<kDimV> out_;

  // Of out_, until it is stored.
  float factors_[2] = {};
  Origin due_{};
  int due_tokens_ = 0;
};

}  // namespace

extern "C" __global__ __launch_bounds__(kThreads, 1) void foveal_sliding_forward(
    const __grid_constant__ Params params) {
  run_roles<ForwardLayout>(
      params, [&] { kShared.queue.schedule(params); }, [&] { load_strips(params); },
      [&] { load_windows(params); }, [&] { describe_strips(params); },
      [&](int warpgroup) { Math(params, warpgroup).run(); });
}

}  // namespace foveal::gpu::hopper
