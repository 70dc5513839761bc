// The summers, and the body of a split kernel.
#pragma once

#include "gpu/hopper/passes/precise_dq.cuh"
#include "gpu/hopper/split/layout.cuh"

namespace foveal::gpu::hopper {

/// Sums kColumns of out, dq, dk or dv, from tiles of `values` if kOfValues and else of `scores`.
template <int kColumns, bool kOfValues>
class Summer {
 public:
  using Means = MeanKeys<Accumulator<kColumns>>;

  FOVEAL_DEVICE Summer(const Params& params, int index, typename Means::Aside& aside)
      : params_(params),
        aside_(aside),
        index_(index),
        first_column_(kTiling.deals_gradients()
                          ? 0
                          : index * kTiling.summed_columns(0) + first_dq_column(params)) {}

  FOVEAL_DEVICE void run() {
    u32 step = 0;
    each_item(shared_.queue, [&](u32 item, const Work& work) {
      sum_.clear();
      if constexpr (kPrecise) means_.sums.clear();
      if constexpr (kStoresWeights)
        slot_ = params_.bundles.first_slot(gathered(work).bundle, gathered(work).member);
      const int tiles = kQueriesStay ? uniform(work.tiles) : QueryWalk(params_, work).left();
#pragma unroll 1
      for (int left = tiles; left > 0; --left, ++step)
        add_tile(step, use_of(item, step), left == 1);
      store(work, use_of(item, step));
    });
  }

 private:
  static constexpr int kStoringWarp = 8;  ///< The first of summer 0.
  static constexpr bool kMerges = kTiling.merges_gradients();
  static constexpr int kOperand = (kPass == Pass::dk_dv && !kOfValues) || kPrecise ? 1 : 0;

  [[nodiscard]] FOVEAL_DEVICE const auto& pipe() const {
    if constexpr (kOfValues) {
      return shared_.values;
    } else {
      return shared_.scores;
    }
  }

  /// The last launch of Pass::precise_dq may read past the tile, for columns that it does not
  /// store.
  FOVEAL_DEVICE void add_tile(u32 step, u32 use, bool last) {
    const Tile<kTileRows, kColumns> tile{
        pipe().acquire(step).panel(first_column_ / kPanelColumns).offset};
    if constexpr (kMerges) shared_.values.wait_full(step);
    shared_.weights.acquire(use);
    if (kStoresWeights && is_bundled(params_) && warp_index() == kStoringWarp) {
      shared_.weights.store(use, params_.weights, slot_);
      slot_ += kTileRows;
    }
    if constexpr (kPass == Pass::forward) {
      const float rescale[2] = {shared_.weights.factors(use).own[0],
                                shared_.weights.factors(use).own[1]};
      if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[1] != 1))
        sum_.each([&](float& x, int half, int) { x *= rescale[half]; });
    }
    if constexpr (kPrecise) means_.reach(uniform(shared_.weights.offset_in_band(use)), aside_);
    const bool takes_turns = kSplit.lags && !last;
    if (takes_turns) Weights::wait_turn(use, index_);
    sum_.pin();
    if constexpr (kPrecise) means_.sums.pin();
    begin_gemm();
    FOVEAL_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      add_rows<0>(sum_, shared_.weights.columns(use, kOperand, i), tile, i);
      if constexpr (kPrecise) add_rows<0>(means_.sums, shared_.weights.columns(use, 0, i), tile, i);
      if constexpr (kMerges) {
        const Tile<kTileRows, kColumns> dout{
            shared_.values.tile(step).panel(first_column_ / kPanelColumns).offset};
        add_rows<0, kDimV / 2>(sum_, shared_.weights.columns(use, 0, i), dout, i);
      }
    }
    commit_gemm();
    if (takes_turns && index_ == 0) Weights::pass_turn(use, 1);
    await<0>(sum_);
    if constexpr (kPrecise) means_.sums.pin();
    pipe().release(step);
    if constexpr (kMerges) shared_.values.release(step);
    shared_.weights.release(use);
  }

  /// Adds 16 rows of the tile, for the columns from kFirst to kEnd. ptxas refuses a wgmma that
  /// needs more registers than the block starts with, which rules out the widest. Those that share
  /// registers must have one shape.
  template <int kFirst, int kEnd = kColumns>
  FOVEAL_DEVICE static void add_rows(Accumulator<kColumns>& sum, u64 weights,
                                     Tile<kTileRows, kColumns> tile, int group) {
    constexpr int kWidth = kEnd - kFirst <= (kMerges ? 128 : 192) ? kEnd - kFirst : 128;
    Wgmma<kWidth>::template issue<true, kStoresWeights, true>(
        reinterpret_cast<float(&)[kWidth / 2]>(sum.x[kFirst / 2]), weights,
        tile.panel(kFirst / kPanelColumns).rows(group));
    if constexpr (kFirst + kWidth < kEnd)
      add_rows<kFirst + kWidth, kEnd>(sum, weights, tile, group);
  }

  FOVEAL_DEVICE void store(const Work& work, u32 use) {
    if constexpr (kTiling.sends_factors()) {
      shared_.weights.wait_full(use);
      const RowFactors factors = shared_.weights.factors(use);
      shared_.weights.release(use);
      if constexpr (kPrecise) {
        means_.gather(aside_);
        store_corrected(params_, work, sum_, means_, factors.own, first_column_, index_ == 0);
      } else {
        store_queries(params_, work, sum_, factors, first_column_);
      }
    } else if constexpr (kPass == Pass::dq) {
      const float factor = kStoresWeights ? params_.weight_factors.of_sums : params_.scale;
      store_queries(params_, work, sum_, {{factor, factor}, {1, 1}}, first_column_);
    } else {
      store_keys<kOfValues>(params_, work, sum_, first_column_);
    }
  }

  const SplitLayout shared_{};
  const Params& params_;
  typename Means::Aside& aside_;
  const int index_;
  const int first_column_;
  Accumulator<kColumns> sum_;
  u32 slot_ = 0;  // Where the next weights are stored.
  Means means_;   // For Pass::precise_dq.
};

template <int kIndex>
FOVEAL_DEVICE void run_summer(const Params& params, int index) {
  raise_registers<kTiling.summer_registers(kIndex)>();
  using Own = Summer<kTiling.summed_columns(kIndex), kTiling.sums_values(kIndex)>;
  typename Own::Means::Aside aside;
  Own(params, index, aside).run();
}

/// A split kernel's body. Two summers that are alike share their code.
template <class Scorer>
FOVEAL_DEVICE void run_split(const Params& params) {
  constexpr SplitLayout shared{};
  constexpr bool kAlike =
      !kTiling.deals_gradients() && kTiling.summed_columns(0) == kTiling.summed_columns(1);
  const auto math = [&](int warpgroup) {
    if (warpgroup == 0) {
      raise_registers<kTiling.scorer_registers(kGathers)>();
      Scorer(params).run();
    } else if (kAlike || warpgroup == 1) {
      run_summer<0>(params, kAlike ? warpgroup - 1 : 0);
    } else {
      run_summer<1>(params, 1);
    }
  };
  run_roles<SplitLayout>(
      params, [&] { shared.queue.schedule(params); }, [&] { load_split_residents(params); },
      [&] { stream_split<true>(params, shared.scores); },
      [&] { stream_split<false>(params, shared.values); }, math);
}

}  // namespace foveal::gpu::hopper
