// The scorer's GEMMs. Without an accumulator to keep, it has registers for much of its resident Q
// or K. That frees shared memory for streamed tiles, and spares its bandwidth.
#pragma once

#include "gpu/hopper/split/layout.cuh"

namespace foveal::gpu::hopper {

class Products {
 public:
  using Scores = Accumulator<kTileRows>;

  FOVEAL_DEVICE void open(const Params& params, u32 item, const Work& work) {
    const Element* rows[2];
    int columns[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const QueryRow query(params, work, half);
      const u32 row = kQueriesStay ? query.row : work.row + thread_row(half);
      const u32 head = kQueriesStay ? query.head : work.kv_head;
      rows[half] = params.resident.at<Element>(static_cast<u32>(work.batch), row, head);
      columns[half] = static_cast<int>(row) < work.row + work.rows ? params.shape.dim : 0;
    }
    load_rows(held_, rows, columns);
    if constexpr (kHeldColumns < kDim) shared_.resident_scores.wait_full(item);
  }

  /// Issues a tile's scores. `first` says that it starts an item.
  FOVEAL_DEVICE void start(Scores& scores, u32 item, u32 step, bool first) const {
    start_scores(scores, step);
    if (kSplit.lags && !first) Weights::pass_turn(use_of(item, step) - 1, 0);
  }

  /// The same, and dP after them.
  FOVEAL_DEVICE void start(Scores& scores, Scores& dp, u32 item, u32 step, bool first) const {
    if (kKeepsValues && first) shared_.resident_values.wait_full(item);
    start_scores(scores, step);
    if constexpr (kKeepsValues) {
      multiply_transposed(dp, shared_.resident_values.tile(item), values(step));
    } else {
      multiply(dp, values(step));
    }
    if (kSplit.lags && !first) Weights::pass_turn(use_of(item, step) - 1, 0);
  }

  /// Waits for all that start() issued, and for room for the weights. `last` ends an item.
  FOVEAL_DEVICE void finish(Scores& scores, u32 item, u32 step, bool last) const {
    shared_.weights.wait_empty(use_of(item, step));
    await<0>(scores);
    if constexpr (kTiling.summers_of(false) == 0) shared_.scores.release(step);
    if constexpr (kStreamsValues && kTiling.summers_of(true) == 0) shared_.values.release(step);
    if constexpr (kHeldColumns < kDim) shared_.resident_scores.release_if(item, last);
    if constexpr (kKeepsValues) shared_.resident_values.release_if(item, last);
  }

  /// Asks for the next tile early, so that the softmax hides the latency.
  FOVEAL_DEVICE void look_ahead(u32 step) { next_is_full_ = shared_.scores.is_full(step + 1); }

 private:
  FOVEAL_DEVICE void start_scores(Scores& scores, u32 step) const {
    if (!next_is_full_) shared_.scores.wait_full(step);
    multiply(scores, shared_.scores.tile(step));
  }

  [[nodiscard]] FOVEAL_DEVICE Tile<kTileRows, kDimV> values(u32 step) const {
    if constexpr (kStreamsValues) return shared_.values.acquire(step);
    return {shared_.scores.tile(step).offset};
  }

  /// Starts acc = resident * streamed^T, over the streamed tile's columns.
  template <int kColumns>
  FOVEAL_DEVICE void multiply(Scores& acc, Tile<kTileRows, kColumns> streamed) const {
    constexpr int kHeldSteps = lesser(kHeldColumns, kColumns) / 16;
    begin_gemm();
    add_step<false>(acc, held_.columns(0), streamed.columns(0));
    FOVEAL_UNROLL
    for (int i = 1; i < kHeldSteps; ++i) add_step<true>(acc, held_.columns(i), streamed.columns(i));
    FOVEAL_UNROLL
    for (int i = kHeldSteps; i < kColumns / 16; ++i) {
      add_step<true>(acc, shared_.resident_scores.tile(0).columns(i - kHeldSteps),
                     streamed.columns(i));
    }
    commit_gemm();
  }

  const SplitLayout shared_{};
  Operand<kHeldColumns> held_;
  bool next_is_full_ = false;
};

}  // namespace foveal::gpu::hopper
