// Hopper's steps of Pass::precise_dq, which gpu/common/precise.cuh explains.
#pragma once

#include "gpu/common/precise.cuh"
#include "gpu/hopper/pipeline/resident_queries.cuh"

namespace foveal::gpu::hopper {

/// Of those that this launch makes.
FOVEAL_DEVICE int first_dq_column(const Params& params) {
  return kTiling.launch_columns() < kDim ? params.first_column : 0;
}

/// A thread's part of a row's excess, before the item's first tile.
FOVEAL_DEVICE float first_excess(const Params& params, const QueryRow& query, RowStatistics row) {
  const bool counts = thread_column() == 0 && !carry_of(params, query).loads;
  return counts ? -true_sum(params, query, row) : 0.0F;
}

FOVEAL_DEVICE void add_row_sums(float (&sums)[2], const Operand<kTileRows>& ds) {
  FOVEAL_UNROLL
  for (int j = 0; j < kTileRows / 4; ++j) sums[j % 2] = add_pair_to(sums[j % 2], ds.x[j]);
}

/// Corrects the thread's rows of dq by their `excess`, and writes them from column `first` on. Of
/// the warpgroups that share a row, only one `corrects_delta`.
template <int kColumns>
FOVEAL_DEVICE void store_corrected(const Params& params, const Work& work,
                                   Accumulator<kColumns>& dq,
                                   MeanKeys<Accumulator<kColumns>>& means, const float (&excess)[2],
                                   int first, bool corrects_delta = true) {
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const QueryRow query(params, work, half);
    if constexpr (!kOptions.ring) {
      means.correct(dq, half, excess[half]);
      if (corrects_delta && query.real && thread_column() == 0)
        atomicAdd(&statistics_of(params, query).delta, excess[half]);  // It waits for no load.
    } else if (const RowCarry carry = carry_of(params, query); carry.stores || carry.finishes) {
      means.correct(dq, half, excess[half], query.in<float>(params.ring_step.corrections),
                    params.shape.dim, first / 32 + thread_column() / 2,
                    [&](int i) { return first + thread_column() + column_step(i); });
    }
  }
  float factor = params.scale;
  if constexpr (kOptions.decoded) factor *= params.fp8.k.mantissa(work.batch, work.kv_head);
  store_queries(params, work, dq, {{factor, factor}, {1, 1}}, first);
}

}  // namespace foveal::gpu::hopper
