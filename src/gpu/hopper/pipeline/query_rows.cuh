// Where queries are resident: a math thread's two rows, and how it stores their results.
#pragma once

#include "gpu/common/queue.cuh"
#include "gpu/hopper/pipeline/store.cuh"

namespace foveal::gpu::hopper {

/// One of the two queries that a math thread holds.
struct QueryRow {
  u32 batch;
  u32 row;
  u32 head;
  bool real;  ///< False past the end of the item.

  FOVEAL_DEVICE QueryRow(const Params& params, const Work& work, int half) {
    const int index = thread_row(half);
    const int token = index >> params.fold_log2;
    batch = kPass == Pass::forward ? work.result_batch : work.batch;
    row = work.row + token;
    head = work.head + index - (token << params.fold_log2);
    real = token < work.rows;
    if constexpr (kGathers) {  // The item's heads need not fill the fold.
      const u32 last = work.head + params.heads_per_item - 1;
      real = real && head <= last;
      head = lesser(head, last);
    }
  }

  template <class T>
  [[nodiscard]] FOVEAL_DEVICE T* in(const View& view) const {
    return view.at<T>(batch, row, head);
  }
};

/// Outside ring attention, one call finishes every real query.
FOVEAL_DEVICE RowCarry carry_of(const Params& params, const QueryRow& query) {
  if constexpr (!kOptions.ring) return {false, false, query.real};
  return query.real ? params.ring_step.carries[query.batch * params.shape.q_rows + query.row]
                    : RowCarry{};
}

/// For a thread's two rows of out or dq.
struct alignas(16) RowFactors {
  float own[2];      ///< Of this call's accumulator,
  float earlier[2];  ///< and of the one carried from earlier ring steps.
};

/// Writes the thread's rows of out or dq, from column `first` on.
template <int kColumns>
FOVEAL_DEVICE void store_queries(const Params& params, const Work& work, Accumulator<kColumns>& acc,
                                 const RowFactors& factors, int first = 0) {
  constexpr bool kOut = kPass == Pass::forward;
  const int columns = (kOut ? params.shape.dim_v : params.shape.dim) - first;
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const QueryRow query(params, work, half);
    const RowCarry carry = carry_of(params, query);
    auto* row = query.in<Element>(kOut ? params.result : params.dq) + first;
    if (kOptions.ring && __any_sync(kAllLanes, carry.loads || carry.stores)) {
      merge_row(acc, half, factors.own[half], row, columns, carry, factors.earlier[half],
                query.in<float>(params.ring_step.accumulator) + first);
    } else {
      store_row(acc, half, factors.own[half], row, columns, carry.finishes);
    }
  }
}

}  // namespace foveal::gpu::hopper
