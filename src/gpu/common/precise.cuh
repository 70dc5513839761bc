// What both families' Pass::precise_dq does beyond Pass::dq.
//
// delta comes from the rounded out, so it is off by some e, and dS by e * P. Rounding dS adds to
// that. Both show in the row's sum of the rounded dS, whose true value is known. The pass takes the
// excess times P K out of dq, and adds it to delta for the passes that follow.
#pragma once

#include "gpu/common/pass.h"
#include "gpu/device/element.cuh"

namespace foveal::gpu {

/// What a row's dS should add up to. `query` is a family's name for a resident row.
FOVEAL_DEVICE float true_sum(const PassParams& params, const auto& query, RowStatistics row) {
  if (!query.real || row.lse2 == infinity()) return 0;
  const float dlse = params.dlse.data != nullptr ? *query.template in<float>(params.dlse) : 0.0F;
  if (params.sink == nullptr) return dlse;
  return fmaf(fast_exp2(fmaf(params.sink[query.head], kLog2E, -row.lse2)), row.delta, dlse);
}

FOVEAL_DEVICE float add_pair_to(float sum, u32 pair) {
  const float2 values = unpack(pair);
  return sum + (values.x + values.y);
}

/// P K. Tensor cores truncate as they accumulate, which over 128k keys loses 0.1% of a sum whose
/// terms have one sign. So every 8,192 keys the accumulator moves aside, to local memory.
template <class Accumulator>
class MeanKeys {
 public:
  /// A variable of its own, or the accumulator would follow it to local memory.
  using Aside = volatile float[sizeof(Accumulator) / sizeof(float)];

  /// Before adding the tile that starts `offset` keys into the item's band.
  FOVEAL_DEVICE void reach(int offset, Aside& aside) {
    constexpr int kStretchLog2 = 13;
    if (offset >> kStretchLog2 <= stretch_) return;
    gather(aside);
    stretch_ = offset >> kStretchLog2;
    sums.each([&](float& x, int r, int i) {
      aside[r * Accumulator::kPerRow + i] = x;
      x = 0;
    });
  }

  /// After the item's last tile.
  FOVEAL_DEVICE void gather(Aside& aside) {
    if (stretch_ == 0) return;
    stretch_ = 0;
    sums.each([&](float& x, int r, int i) { x += aside[r * Accumulator::kPerRow + i]; });
  }

  /// Corrects the thread's r-th row of dq by its `excess`.
  FOVEAL_DEVICE void correct(Accumulator& dq, int r, float excess) {
    FOVEAL_UNROLL
    for (int i = 0; i < Accumulator::kPerRow; ++i) dq.at(r, i) -= excess * sums.at(r, i);
  }

  /// The same in a ring step, so that the sum of all steps' dq so far is corrected. `carried` is
  /// the row of RingStep::corrections, in which each of the row's threads has a `slot` for the
  /// excess. The thread's i-th column is column_of(i).
  FOVEAL_DEVICE void correct(Accumulator& dq, int r, float excess, float* carried, int columns,
                             int slot, auto column_of) {
    const float total = carried[columns + slot] + excess;
    carried[columns + slot] = total;
    correct(dq, r, total);
    FOVEAL_UNROLL
    for (int i = 0; i < Accumulator::kPerRow; i += 2) {
      if (column_of(i) >= columns) break;
      float2& pair = *reinterpret_cast<float2*>(carried + column_of(i));
      dq.at(r, i) -= excess * pair.x;
      dq.at(r, i + 1) -= excess * pair.y;
      pair = {pair.x + sums.at(r, i), pair.y + sums.at(r, i + 1)};
    }
  }

  Accumulator sums;

 private:
  int stretch_ = 0;
};

}  // namespace foveal::gpu
