// Planning, between the documents and the items: one block lays out the stored dS, if it fits.
#pragma once

#include "gpu/device/device.cuh"
#include "gpu/plan/plan.h"

namespace foveal::gpu {

/// A warp takes a document, and its lanes the slabs. They stop once dS is known not to fit.
FOVEAL_DEVICE void place_slabs(const PlanParams& params, int runs, SlabTotals& totals) {
  const StoredDs& stored = params.stored_ds;
  for (int index = thread_index() / 32; index < runs; index += kPlanThreads / 32) {
    const Run run = params.keys.runs[index];
    if (run.partner < 0) continue;
    const Interval queries = params.queries.runs[run.partner].rows;
    for (int number = lane_index(); number < ceil_div(run.rows.size(), Slab::kKeys); number += 32) {
      Slab slab = cut_slab(params.mask, queries, run.rows, number, stored.fold_log2);
      slab.offset = atomicAdd(&totals.groups, lesser(slab.groups, stored.capacity + 1));
      if (slab.offset + slab.groups > stored.capacity) return;
      atomicAdd(&totals.slabs, 1U);
      atomicMax(&totals.longest, slab.groups);
      stored.slabs[run.batch * params.shape.k_rows + run.rows.begin + number * Slab::kKeys] = slab;
    }
  }
}

/// Unless the host has chosen, this takes stored dS in place of the two passes if it fits and pays.
FOVEAL_DEVICE void plan_slabs(const PlanParams& params, int runs) {
  constexpr int kLeastMeanLength = 32;  // Shorter documents do better by sharing items.
  const StoredDs& stored = params.stored_ds;
  const Shape& shape = params.shape;
  int* chosen = params.offer.chosen;
  __shared__ SlabTotals totals;
  if (threadIdx.x == 0) totals = {};
  __syncthreads();
  if (chosen == nullptr || (*chosen == 0 && runs <= shape.batch * shape.k_rows / kLeastMeanLength))
    place_slabs(params, runs, totals);
  __syncthreads();
  const int rounds = stored.rounds_for(shape.heads, totals);
  if (threadIdx.x == 0 && chosen != nullptr && rounds > 0) *chosen = Choice::kStoredDs;
  if (thread_index() >= stored.most_rounds) return;
  const auto first_head = [&](int round) -> u32 {
    const int draws = shape.heads / stored.heads_per_item;
    return round < rounds ? round * draws / rounds * stored.heads_per_item : shape.heads;
  };
  const u32 first = first_head(thread_index());
  stored.rounds[threadIdx.x] = {first, first_head(thread_index() + 1) - first, {}};
}

}  // namespace foveal::gpu
