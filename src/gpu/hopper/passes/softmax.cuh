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
/// and moves only when a thread's weights of one tile add up to more than 2^8. Most tiles therefore
/// need no shuffles and no rescaling of the output accumulator. It moves after the exponentials,
/// unless those could overflow.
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
    exponentiate(scores, sum_);
  }

  /// After start(): whether both rows have a reference that extend() can trust.
  [[nodiscard]] FOVEAL_DEVICE bool is_settled() const { return max(excess_[0], excess_[1]) == 0; }

  /// As start(), for later tiles. Returns whether earlier weights must be multiplied by `rescale`.
  ///
  /// While it `trusts` the references it looks for no maximum, so top() is unknown. If the sums
  /// then show that an exponent may have been out of range, it stops trusting, and has restore()
  /// make the scores again. The results have the same bits either way.
  template <int kColumns>
  FOVEAL_DEVICE bool extend(Accumulator<kColumns>& scores, float scale2, float (&rescale)[2],
                            const PingPong& ping_pong, bool& trusts, auto restore) {
    while (true) {
      scores.each([&](float& x, int half, int) { x = exponent(x, scale2, offset_[half]); });
      bool moved = !trusts && exceeds_range(scores);
      ping_pong.wait(Section::exponentials);
      if (moved) move_reference(scores, rescale);
      float sums[2];
      exponentiate(scores, sums);
      const float most = fmaxf(sums[0], sums[1]);
      if (kMovesLate && __any_sync(kAllLanes, most > kMostSum)) {
        if (trusts && __any_sync(kAllLanes, most > kSumInRange)) {
          restore();
          trusts = false;
          // These hold already, but setting them here frees their registers for restore().
          for (int half = 0; half < 2; ++half) reference_[half] = offset_[half], excess_[half] = 0;
          continue;
        }
        if (!moved) rescale[0] = rescale[1] = 1;
        scale_down(scores, sums, rescale);
        moved = true;
      }
      sum_[0] += sums[0], sum_[1] += sums[1];
      return moved;
    }
  }

  template <int kColumns>
  FOVEAL_DEVICE bool extend(Accumulator<kColumns>& scores, float scale2, float (&rescale)[2],
                            const PingPong& ping_pong) {
    bool trusts = false;
    return extend(scores, scale2, rescale, ping_pong, trusts, [] {});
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
  /// The split forward always looks for maxima, and a vote after the exponentials would delay its
  /// weights. Its reference moves before the exponentials, as soon as one weight would exceed 2^8.
  static constexpr bool kMovesLate = !kTiling.is_split();
  static constexpr float kMostSum = 0x1p8F;
  static constexpr float kMostExponent = kMovesLate ? 64 : 8;
  static constexpr float kSumInRange = 0x1p63F;  // A sum up to this proves its exponents in range.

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
  FOVEAL_DEVICE bool exceeds_range(Accumulator<kColumns>& exponents) {
    FOVEAL_UNROLL
    for (int i = 0; i < Accumulator<kColumns>::kPerRow; i += 2) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        excess_[half] = max(max(excess_[half], __float_as_int(exponents.at(half, i))),
                            __float_as_int(exponents.at(half, i + 1)));
      }
    }
    return __any_sync(kAllLanes, max(excess_[0], excess_[1]) > __float_as_int(kMostExponent));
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
      const bool stays = offset == reference_[half] && top <= kMostExponent;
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

  /// Moves the reference after the exponentials, for the rows in which a thread's sum is too large.
  /// Their largest weight becomes 1, which 16 bits hold exactly. The reference stays a little below
  /// that weight's logit, whatever the logarithm's error, so that top() remains exact.
  template <int kColumns>
  FOVEAL_DEVICE void scale_down(Accumulator<kColumns>& weights, float (&sums)[2],
                                float (&rescale)[2]) {
    constexpr float kMargin = 0x1p-14F;
    float factors[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float rise = fast_log2(max_over_lanes(row_max(weights, half), 1, 4)) - kMargin;
      const float before = offset_[half];
      if (max_over_lanes(sums[half], 1, 4) > kMostSum) reference_[half] = offset_[half] += rise;
      const float step = before - offset_[half];
      excess_[half] = __float_as_int(fmaxf(__int_as_float(excess_[half]) + step, 0.0F));
      factors[half] = fast_exp2(step);
      sums[half] *= factors[half];
      sum_[half] *= factors[half];
      rescale[half] *= factors[half];
    }
    weights.each([&](float& x, int half, int) { x *= factors[half]; });
  }

  template <int kColumns>
  FOVEAL_DEVICE static void exponentiate(Accumulator<kColumns>& exponents, float (&totals)[2]) {
    float sums[2][2] = {};
    exponents.each([&](float& x, int half, int i) {
      x = fast_exp2(x);
      sums[half][i % 2] = i < 2 ? x : sums[half][i % 2] + x;
    });
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) totals[half] = sums[half][0] + sums[half][1];
  }

  float reference_[2];  // -inf until the row has seen a key.
  float offset_[2];     // The reference, or 0 where that is too large to fuse.
  int excess_[2];       // The bits of this thread's largest exponent since then, and at least 0.
  float sum_[2];        // Of this thread's weights.
};

}  // namespace foveal::gpu::hopper
