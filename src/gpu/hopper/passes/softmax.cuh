// The online softmax of a thread's two rows, with lazy rescaling (as in FlashAttention-4).
#pragma once

#include "gpu/common/scores.cuh"
#include "gpu/hopper/pipeline/roles.cuh"
#include "gpu/hopper/pipeline/tile.cuh"

namespace foveal::gpu::hopper {

/// One FMA scales a score and subtracts the rounded reference. For a reference above this size the
/// rounding error would show in the weights, so such rows scale and subtract separately.
constexpr float kLargestOffset = 4096;

/// `own_sum` is the sum of this thread's weights. The rest is as in merge_sink().
FOVEAL_DEVICE RowTotals totals_of(float own_sum, float logit, float sink) {
  return merge_sink<FastMath>(sum_over_lanes(own_sum, 1, 4), logit, sink);
}

template <int kColumns>
FOVEAL_DEVICE float row_max(Accumulator<kColumns>& scores, int half) {
  float most[2] = {scores.at(half, 0), scores.at(half, 1)};
  FOVEAL_UNROLL
  for (int i = 2; i < Accumulator<kColumns>::kPerRow; ++i)
    most[i % 2] = fmaxf(most[i % 2], scores.at(half, i));
  return fmaxf(most[0], most[1]);
}

FOVEAL_DEVICE float zero_if_unseen(float top) { return top == -infinity() ? 0.0F : top; }

/// Weights are exp2(scale2 * score - reference). The *reference* is an earlier maximum of the row,
/// and is updated only when a weight would exceed 2^kHeadroom. Most tiles therefore need no
/// shuffles and no rescaling of the output accumulator.
class Softmax {
 public:
  /// Turns the scores of a row's first tile into weights. The ping-pong wait stands before a
  /// branch, because ptxas would otherwise hoist exponentials above the barrier.
  template <int kColumns>
  FOVEAL_DEVICE void start(Accumulator<kColumns>& scores, float scale2, const PingPong& ping_pong) {
    float rest[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      settle(half, exponent(max_over_lanes(row_max(scores, half), 1, 4), scale2, 0));
      rest[half] = zero_if_unseen(reference_[half]) - offset_[half];
    }
    scores.each([&](float& x, int half, int) { x = exponent(x, scale2, offset_[half]); });
    ping_pong.wait(Section::exponentials);
    if (__any_sync(kAllLanes, rest[0] != 0 || rest[1] != 0)) {
      scores.each([&](float& x, int half, int) { x -= rest[half]; });
    }
    const float2 sums = exponentiate(scores);
    sum_[0] = sums.x, sum_[1] = sums.y;
  }

  /// The same for later tiles. Returns whether earlier weights must be multiplied by `rescale`.
  template <int kColumns>
  FOVEAL_DEVICE bool extend(Accumulator<kColumns>& scores, float scale2, float (&rescale)[2],
                            const PingPong& ping_pong) {
    scores.each([&](float& x, int half, int) { x = exponent(x, scale2, offset_[half]); });
    const bool stale = exceeds_headroom(scores);
    ping_pong.wait(Section::exponentials);
    if (stale) move_reference(scores, rescale);
    add(exponentiate(scores));
    return stale;
  }

  /// After start(): whether both rows have a reference that speculate() can trust.
  [[nodiscard]] FOVEAL_DEVICE bool is_settled() const { return max(excess_[0], excess_[1]) == 0; }

  /// extend(), but while it `trusts` the references it looks for no maximum, so top() is unknown.
  /// If the weights' sums then show that a reference may have had to move, it stops trusting, and
  /// has restore() make the scores again. Either way the results have the bits of extend()'s.
  template <int kColumns>
  FOVEAL_DEVICE bool speculate(Accumulator<kColumns>& scores, float scale2, float (&rescale)[2],
                               bool& trusts, auto restore) {
    constexpr auto kMostSum = static_cast<float>(1LL << (static_cast<int>(kHeadroom) - 1));
    while (true) {
      scores.each([&](float& x, int half, int) { x = exponent(x, scale2, offset_[half]); });
      const bool stale = !trusts && exceeds_headroom(scores);
      if (stale) move_reference(scores, rescale);
      const float2 sums = exponentiate(scores);
      if (!__any_sync(kAllLanes, trusts && fmaxf(sums.x, sums.y) > kMostSum)) {
        add(sums);
        return stale;
      }
      restore();
      trusts = false;
      // These hold already, but setting them here frees their registers for restore().
      for (int half = 0; half < 2; ++half) reference_[half] = offset_[half], excess_[half] = 0;
    }
  }

  FOVEAL_DEVICE void demand_weights() const { demand(sum_[0] + sum_[1]); }

  /// The largest logit that this thread has held of the row.
  [[nodiscard]] FOVEAL_DEVICE float top(int half) const {
    return (reference_[half] + excess(half)) * kLn2;
  }

  /// Whether one of those logits was NaN, which fmaxf() ignores.
  [[nodiscard]] FOVEAL_DEVICE bool met_nan(int half) const {
    return sum_[half] != sum_[half] && reference_[half] != infinity();
  }

  [[nodiscard]] FOVEAL_DEVICE RowTotals finish(int half, float sink) const {
    return totals_of(sum_[half], __fmul_rn(reference_[half], kLn2), sink);
  }

 private:
  /// Weights are rounded to the input's type, and bf16 has the range of fp32.
  static constexpr float kHeadroom = FOVEAL_FLOAT16 ? 8 : 32;

  /// Rounding toward zero keeps the most negative finite bias finite, so that it hides no key.
  FOVEAL_DEVICE static float exponent(float score, float scale2, float offset) {
    if constexpr (kOptions.bias_bytes() > 0) return __fmaf_rz(score, scale2, -offset);
    return fmaf(score, scale2, -offset);
  }

  [[nodiscard]] FOVEAL_DEVICE float excess(int half) const {
    return offset_[half] == reference_[half] ? __int_as_float(excess_[half]) : 0.0F;
  }

  /// Sets the reference. Beyond kLargestOffset the excess is infinite, so every tile rescales.
  FOVEAL_DEVICE void settle(int half, float reference) {
    const bool ordinary = fabsf(reference) <= kLargestOffset;
    reference_[half] = reference;
    offset_[half] = ordinary ? reference : 0.0F;
    excess_[half] = __float_as_int(ordinary ? 0.0F : infinity());
  }

  /// Raises each row's excess, and tells whether any of the warp's is now too large. Only positive
  /// exponents matter here, and those order like integers, of which one instruction compares three.
  template <int kColumns>
  FOVEAL_DEVICE bool exceeds_headroom(Accumulator<kColumns>& exponents) {
    FOVEAL_UNROLL
    for (int i = 0; i < Accumulator<kColumns>::kPerRow; i += 2) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        excess_[half] = max(max(excess_[half], __float_as_int(exponents.at(half, i))),
                            __float_as_int(exponents.at(half, i + 1)));
      }
    }
    return __any_sync(kAllLanes, max(excess_[0], excess_[1]) > __float_as_int(kHeadroom));
  }

  /// `exponents` are relative to the old offset before, and to the new reference after.
  template <int kColumns>
  FOVEAL_DEVICE void move_reference(Accumulator<kColumns>& exponents, float (&rescale)[2]) {
    float rest[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float before = reference_[half] - offset_[half];
      const float top =
          max_over_lanes(fmaxf(row_max(exponents, half), before + excess(half)), 1, 4);
      const float offset = offset_[half];
      // A row rescales only if it needs to itself: the warp's other rows can be padding.
      const bool stays = offset == reference_[half] && top <= kHeadroom;
      const int old_excess = excess_[half];
      settle(half, stays ? offset : offset + top);
      excess_[half] = stays ? old_excess : excess_[half];
      // Use the step of the rounded reference, or weights and reference would drift apart.
      const bool ordinary = offset_[half] == reference_[half];
      rest[half] = ordinary ? reference_[half] - offset : zero_if_unseen(top);
      rescale[half] = fast_exp2(before - rest[half]);
      sum_[half] *= rescale[half];
    }
    exponents.each([&](float& x, int half, int) { x -= rest[half]; });
  }

  /// Returns the sums of the thread's two rows.
  template <int kColumns>
  FOVEAL_DEVICE static float2 exponentiate(Accumulator<kColumns>& exponents) {
    float sums[2][2] = {};
    exponents.each([&](float& x, int half, int i) {
      x = fast_exp2(x);
      sums[half][i % 2] = i < 2 ? x : sums[half][i % 2] + x;
    });
    return {sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]};
  }

  FOVEAL_DEVICE void add(float2 sums) { sum_[0] += sums.x, sum_[1] += sums.y; }

  float reference_[2];  // -inf until the row has seen a key.
  float offset_[2];     // The reference, or 0 where that is too large to fuse.
  int excess_[2];       // The bits of this thread's largest exponent since then, and at least 0.
  float sum_[2];        // Of this thread's weights.
};

}  // namespace foveal::gpu::hopper
