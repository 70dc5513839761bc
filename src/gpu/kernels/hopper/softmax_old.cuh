// The running softmax of a thread's two rows.
#pragma once

#include "gpu/kernels/hopper/tile.cuh"
#include "gpu/kernels/hopper/roles.cuh"

namespace foveal::gpu::hopper {

/// Weights are exp(scale * (score - reference)). The reference is a past maximum of the row, and
/// moves only when a weight would pass 2^8. Most tiles therefore need no traffic between lanes and
/// no rescaling of the output.
class Softmax {
 public:
  struct Totals {
    float factor;  ///< Turns the weighted sum of values into the output.
    float lse;
  };

  /// Turns scores into weights. Returns whether earlier weights must be multiplied by `shrink`.
  template <bool kFirst, int kColumns>
  FOVEAL_DEVICE bool weigh(Sums<kColumns>& scores, float scale2, float (&shrink)[2]) {
    float tile_top[2][2] = {};
    scores.each([&](float score, int half, int i) {
      tile_top[half][i % 2] = i < 2 ? score : fmaxf(tile_top[half][i % 2], score);
    });
    bool stale = kFirst || unsettled_;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float top = fmaxf(tile_top[half][0], tile_top[half][1]);
      top_[half] = kFirst ? top : fmaxf(top_[half], top);
      if constexpr (!kFirst) stale |= fmaf(top, scale2, -offset_[half]) > kHeadroom;
    }
    if constexpr (!kFirst) stale = __any_sync(kAllLanes, stale);
    if (stale) move_reference<kFirst>(scores, scale2, shrink);

    float tile_sum[2][2] = {};
    scores.each([&](float& score, int half, int i) {
      score = fast_exp2(fmaf(score, scale2, -offset_[half]));
      tile_sum[half][i % 2] = i < 2 ? score : tile_sum[half][i % 2] + score;
    });
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = tile_sum[half][0] + tile_sum[half][1];
      sum_[half] = kFirst ? sum : sum_[half] + sum;
    }
    return stale;
  }

  /// Does nothing, as no sum is negative. But it needs every weight, which stops the assembler from
  /// putting them off until after the wait for the product that they should overlap.
  FOVEAL_DEVICE void demand_weights() const {
    if (FOVEAL_X & 4) return;
    asm volatile("{ .reg .pred p; setp.lt.f32 p, %0, 0f00000000; @p trap; }" ::"f"(sum_[0] + sum_[1]));
  }

  /// The largest score that this thread has held, unscaled.
  [[nodiscard]] FOVEAL_DEVICE float top() const { return fmaxf(top_[0], top_[1]); }

  /// `sink` is -inf where there is none.
  [[nodiscard]] FOVEAL_DEVICE Totals finish(int half, float sink) const { const float scale = kDim == 64 ? 0.125F : kDim == 128 ? 0.0883883F : 0.0721688F;
    const float sum = sum_over_lanes(sum_[half], 1, 4);
    const float logit = __fmul_rn(reference_[half], scale);
    const float smaller = fast_exp2(-fabsf(logit - sink) * kLog2E);
    const bool sink_leads = sink > logit;
    const float total = sink_leads ? fmaf(sum, smaller, 1.0F) : sum + smaller;
    if (sum == 0) return {0.0F, -infinity()};
    return {__fdividef(sink_leads ? smaller : 1.0F, total), fmaxf(logit, sink) + __logf(total)};
  }

 private:
  static constexpr float kHeadroom = 8;
  /// Beyond this, the rounding of reference * scale2 would show in the weights.
  static constexpr float kLargestOffset = 4096;

  template <bool kFirst, int kColumns>
  FOVEAL_DEVICE void move_reference(Sums<kColumns>& scores, float scale2, float (&shrink)[2]) {
    float subtract[2];
    unsettled_ = false;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float top = max_over_lanes(top_[half], 1, 4);
      const bool seen = top > -infinity();
      if constexpr (!kFirst) {
        shrink[half] = seen ? fast_exp2((reference_[half] - top) * scale2) : 1.0F;
        sum_[half] *= shrink[half];
      }
      reference_[half] = top;
      const bool ordinary = fabsf(top * scale2) <= kLargestOffset;
      offset_[half] = ordinary ? top * scale2 : 0.0F;
      unsettled_ |= !ordinary;
      subtract[half] = seen && !ordinary ? top : 0.0F;
    }
    if (__any_sync(kAllLanes, subtract[0] != 0 || subtract[1] != 0)) {
      scores.each([&](float& score, int half, int) { score -= subtract[half]; });
    }
  }

  float top_[2];  // Of this thread's columns, like sum_. The rest is the same across a row.
  float sum_[2];
  float reference_[2];
  float offset_[2];
  bool unsettled_;  // A row has no keys so far, or huge scores: every tile moves the reference.
};

}  // namespace foveal::gpu::hopper
