// The summers, and the body of a split kernel.
#pragma once

#include "gpu/hopper/split/layout.cuh"

namespace foveal::gpu::hopper {

/// Sums kColumns of out, dq, dk or dv, from tiles of `values` if kOfValues and else of `scores`.
template <int kColumns, bool kOfValues>
class Summer {
 public:
  FOVEAL_DEVICE Summer(const Params& params, int index)
      : params_(params),
        index_(index),
        first_column_(kPass == Pass::dk_dv ? 0 : index * kTiling.summed_columns(0)) {}

  FOVEAL_DEVICE void run() {
    u32 step = 0;
    each_item(shared_.queue, [&](u32 item, const Work& work) {
      // In the forward each item takes one more stage of weights, for its last factors.
      const u32 extra = kPass == Pass::forward ? item : 0;
      sum_.clear();
      const int tiles = kQueriesStay ? uniform(work.tiles) : QueryWalk(params_, work).left();
#pragma unroll 1
      for (int left = tiles; left > 0; --left, ++step) add_tile(step, step + extra, left == 1);
      store(work, step + extra);
    });
  }

 private:
  static constexpr int kOperand = kPass == Pass::dk_dv && !kOfValues ? 1 : 0;

  [[nodiscard]] FOVEAL_DEVICE const auto& pipe() const {
    if constexpr (kOfValues) {
      return shared_.values;
    } else {
      return shared_.scores;
    }
  }

  FOVEAL_DEVICE void add_tile(u32 step, u32 use, bool last) {
    const Tile<kTileRows, kColumns> tile{
        pipe().acquire(step).panel(first_column_ / kPanelColumns).offset};
    shared_.weights.acquire(use);
    if constexpr (kPass == Pass::forward) {
      const float rescale[2] = {shared_.weights.factors(use).own[0],
                                shared_.weights.factors(use).own[1]};
      if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[1] != 1))
        sum_.each([&](float& x, int half, int) { x *= rescale[half]; });
    }
    const bool takes_turns = kSplit.lags && !last;
    if (takes_turns) Weights::wait_turn(use, index_);
    sum_.pin();
    begin_gemm();
    FOVEAL_UNROLL
    for (int i = 0; i < kGroups; ++i)
      add_rows<0>(shared_.weights.columns(use, kOperand, i), tile, i);
    commit_gemm();
    if (takes_turns && index_ == 0) Weights::pass_turn(use, 1);
    await<0>(sum_);
    pipe().release(step);
    shared_.weights.release(use);
  }

  /// Adds 16 rows of the tile, for the columns from kFirst on. ptxas refuses a wgmma that needs
  /// more registers than the block starts with, which rules out the widest.
  template <int kFirst>
  FOVEAL_DEVICE void add_rows(u64 weights, Tile<kTileRows, kColumns> tile, int group) {
    constexpr int kWidth = kColumns - kFirst <= 192 ? kColumns - kFirst : 128;
    Wgmma<kWidth>::template issue<true, false, true>(
        reinterpret_cast<float(&)[kWidth / 2]>(sum_.x[kFirst / 2]), weights,
        tile.panel(kFirst / kPanelColumns).rows(group));
    if constexpr (kFirst + kWidth < kColumns) add_rows<kFirst + kWidth>(weights, tile, group);
  }

  FOVEAL_DEVICE void store(const Work& work, u32 use) {
    if constexpr (kPass == Pass::forward) {
      shared_.weights.wait_full(use);
      const RowFactors factors = shared_.weights.factors(use);
      shared_.weights.release(use);
      store_queries(params_, work, sum_, factors, first_column_);
    } else if constexpr (kPass == Pass::dq) {
      store_queries(params_, work, sum_, {{params_.scale, params_.scale}, {1, 1}}, first_column_);
    } else {
      store_keys<kOfValues>(params_, work, sum_, first_column_);
    }
  }

  const SplitLayout shared_{};
  const Params& params_;
  const int index_;
  const int first_column_;
  Accumulator<kColumns> sum_;
};

template <int kIndex>
FOVEAL_DEVICE void run_summer(const Params& params, int index) {
  raise_registers<kTiling.summer_registers(kIndex)>();
  Summer<kTiling.summed_columns(kIndex), kTiling.sums_values(kIndex)>(params, index).run();
}

/// A split kernel's body. Two summers that are alike share their code.
template <class Scorer>
FOVEAL_DEVICE void run_split(const Params& params) {
  constexpr SplitLayout shared{};
  constexpr bool kAlike =
      kPass != Pass::dk_dv && kTiling.summed_columns(0) == kTiling.summed_columns(1);
  const auto math = [&](int warpgroup) {
    if (warpgroup == 0) {
      raise_registers<kTiling.scorer_registers()>();
      Scorer(params).run();
    } else if (kAlike || warpgroup == 1) {
      run_summer<0>(params, kAlike ? warpgroup - 1 : 0);
    } else {
      run_summer<1>(params, 1);
    }
  };
  run_roles<SplitLayout>([&] { shared.queue.schedule(params); },
                         [&] { load_split_residents(params); },
                         [&] { stream_split<true>(params, shared.scores); },
                         [&] { stream_split<false>(params, shared.values); }, math);
}

}  // namespace foveal::gpu::hopper
