// The running softmax of a thread's two rows, where the weights become e4m3.
#pragma once

#include "gpu/kernels/hopper/softmax.cuh"

namespace foveal::gpu::hopper {

/// Weights are 256 * exp2(scale2 * (score - maximum)). e4m3 has no range to spare for a reference
/// that lags behind the maximum, as Softmax's does.
class Fp8Softmax {
 public:
  using Scores = Sums<kTileRows>;

  /// The rows' maxima with one more tile.
  struct Rise {
    float top[2];
    float base[2];    ///< The same, but 0 for a row that has seen no key.
    float offset[2];  ///< Of the tile's exponents.
  };

  FOVEAL_DEVICE void restart(float scale2) {
    scale2_ = scale2;
    top_[0] = top_[1] = -infinity();
    sum_[0] = sum_[1] = 0;
  }

  /// Positive scores order like integers, of which one instruction compares three. The result
  /// counts only if it holds() in the whole warp.
  [[nodiscard]] FOVEAL_DEVICE Rise quick_rise(Scores& scores) const {
    Rise rise;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto bits = [&](int i) { return __float_as_int(scores.at(half, i)); };
      int most[2] = {bits(0), bits(1)};
      FOVEAL_UNROLL
      for (int i = 2; i < Scores::kPerRow; i += 2) {
        most[i / 2 % 2] = max(max(most[i / 2 % 2], bits(i)), bits(i + 1));
      }
      rise.base[half] = rise.top[half] = row_top(half, __int_as_float(max(most[0], most[1])));
      rise.offset[half] = fmaf(rise.top[half], scale2_, -kLift);
    }
    return rise;
  }

  /// Whether no maximum is negative, or too large to fuse.
  [[nodiscard]] FOVEAL_DEVICE bool holds(const Rise& rise) const {
    const auto bits = [&](int half) { return __float_as_uint(rise.top[half] * scale2_); };
    return greater(bits(0), bits(1)) <= __float_as_uint(kLargestOffset);
  }

  /// Takes a large maximum off the scores at once. Where a row's quick_rise() holds, this gives the
  /// same bits: the warp's other rows can be padding.
  FOVEAL_DEVICE Rise careful_rise(Scores& scores) const {
    Rise rise;
    float first[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      rise.top[half] = row_top(half, row_max(scores, half));
      const float base = rise.base[half] = zero_if_unseen(rise.top[half]);
      first[half] = fabsf(base) * scale2_ <= kLargestOffset ? 0.0F : base;
      rise.offset[half] = fmaf(base - first[half], scale2_, -kLift);
    }
    if (__any_sync(kAllLanes, first[0] != 0 || first[1] != 0)) {
      scores.each([&](float& x, int half, int) { x -= first[half]; });
    }
    return rise;
  }

  /// Turns scores into weights; earlier ones must be multiplied by `shrink`. After the first few it
  /// calls meanwhile(their sum).
  FOVEAL_DEVICE void weigh(Scores& scores, const Rise& rise, float (&shrink)[2], auto meanwhile) {
    constexpr int kFirstFew = 10;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      shrink[half] = fast_exp2((top_[half] - rise.base[half]) * scale2_);
      top_[half] = rise.top[half];
    }
    scores.each([&](float& x, int half, int i) {
      if (half == 0 && i == kFirstFew) meanwhile(sum_[0] + sum_[1]);
      x = fast_exp2(fmaf(x, scale2_, -rise.offset[half]));
      sum_[half] = i == 0 ? fmaf(sum_[half], shrink[half], x) : sum_[half] + x;
    });
    asm volatile("" : "+f"(sum_[0]), "+f"(sum_[1])::"memory");
  }

  // These three are as in Softmax.

  [[nodiscard]] FOVEAL_DEVICE float top(int half) const { return top_[half] * (scale2_ * kLn2); }

  [[nodiscard]] FOVEAL_DEVICE bool met_nan(int half) const {
    return sum_[half] != sum_[half] && top_[half] != infinity();
  }

  [[nodiscard]] FOVEAL_DEVICE Totals finish(int half, float sink) const {
    constexpr float kUnit = 1.0F / (1 << kLift);
    Totals totals = totals_of(sum_[half] * kUnit, top(half), sink);
    totals.factor *= kUnit;
    return totals;
  }

 private:
  static constexpr int kLift = 8;

  [[nodiscard]] FOVEAL_DEVICE float row_top(int half, float of_thread) const {
    return max_over_lanes(fmaxf(of_thread, top_[half]), 1, 4);
  }

  float scale2_ = 0;
  float top_[2] = {};  // In the scores' own units.
  float sum_[2] = {};  // Of this thread's weights.
};

}  // namespace foveal::gpu::hopper
