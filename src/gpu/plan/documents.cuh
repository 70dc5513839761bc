// Planning, first step: one block checks the boundaries and turns them into paired runs.
#pragma once

#include "gpu/plan/block_scan.cuh"
#include "gpu/plan/slabs.cuh"

namespace foveal::gpu {

/// The first error that any thread finds in the boundaries. It lives in shared memory.
struct FirstFault {
  int found;
  int ids_may_repeat;
  Fault fault;
  i64 culprit;

  FOVEAL_DEVICE void record(Fault kind, i64 value) {
    if (atomicExch(&found, 1) != 0) return;
    fault = kind;
    culprit = value;
  }
};

FOVEAL_DEVICE void read_slots(const Side& side, FirstFault& first) {
  for (int index = thread_index(); index < side.boundaries.slots; index += kPlanThreads) {
    const Slot slot = side.boundaries.slot(index);
    if (slot.fault != Fault::none) first.record(slot.fault, slot.culprit);
    side.runs[index] = {slot.rows, slot.batch, index};
  }
  if (threadIdx.x == 0) *side.run_count = side.boundaries.slots;
}

/// Sets `may_repeat` unless each row's ids ascend up to its padding, as they usually do.
FOVEAL_DEVICE void find_segments(const Side& side, int batches, int& may_repeat) {
  constexpr int kRowsPerThread = 8;
  const IndexArray& ids = side.boundaries.segment_ids;
  const int rows = side.boundaries.rows;
  const int pieces_per_batch = ceil_div(rows, kRowsPerThread);
  const int pieces = batches * pieces_per_batch;
  int count = 0;
  for (int first_piece = 0; first_piece < pieces; first_piece += kPlanThreads) {
    const int piece = first_piece + thread_index();
    const int batch = piece / pieces_per_batch;
    const int first_row = piece % pieces_per_batch * kRowsPerThread;
    i64 id[kRowsPerThread + 2];  // With one neighbour on each side.
    FOVEAL_UNROLL
    for (int i = 0; i < kRowsPerThread + 2; ++i) {
      const int row = first_row + i - 1;
      id[i] = piece < pieces && row >= 0 && row < rows ? ids.at(row, batch) : 0;
    }
    int starts = 0;
    FOVEAL_UNROLL
    for (int i = 1; i <= kRowsPerThread; ++i) starts += id[i] != 0 && id[i] != id[i - 1] ? 1 : 0;
    int run = block_scan(starts, count) - 1;
    FOVEAL_UNROLL
    for (int i = 1; i <= kRowsPerThread; ++i) {
      if (id[i] == 0) continue;
      if (id[i] != id[i - 1]) {
        ++run;
        side.runs[run].rows.begin = first_row + i - 1;
        side.runs[run].batch = batch;
        if (first_row + i > 1 && (id[i - 1] == 0 || id[i - 1] > id[i])) may_repeat = 1;
        side.runs[run].partner = run;  // Unless the other side has ids of its own.
      }
      if (id[i] != id[i + 1]) side.runs[run].rows.end = first_row + i;
    }
  }
  if (threadIdx.x == 0) *side.run_count = count;
}

/// Finds a side's runs by (batch row, id): an open-addressed table, half full, of run numbers.
class IdTable {
 public:
  FOVEAL_DEVICE explicit IdTable(const Side& side) : side_(side), size_(2U * *side.run_count) {}

  FOVEAL_DEVICE void build(FirstFault& first) const {
    if (size_ == 0) return;
    for (u32 i = threadIdx.x; i < size_; i += kPlanThreads) side_.id_table[i] = -1;
    __syncthreads();
    for (int run = thread_index(); run < *side_.run_count; run += kPlanThreads) {
      const Key key = key_of(side_, run);
      for (u32 i = home(key);; i = (i + 1) % size_) {
        const int occupant = atomicCAS(&side_.id_table[i], -1, run);
        if (occupant < 0) break;
        if (key_of(side_, occupant) == key) {
          first.record(Fault::repeated_id, key.id);
          break;
        }
      }
    }
    __syncthreads();
  }

  /// Gives each run of `other` its partner in this table.
  FOVEAL_DEVICE void pair(const Side& other) const {
    for (int run = thread_index(); run < *other.run_count; run += kPlanThreads) {
      other.runs[run].partner = find(key_of(other, run));
    }
  }

 private:
  struct Key {
    i64 id;
    int batch;

    FOVEAL_DEVICE bool operator==(const Key& other) const {
      return id == other.id && batch == other.batch;
    }
  };

  FOVEAL_DEVICE static Key key_of(const Side& side, int run) {
    const int batch = side.runs[run].batch;
    return {side.boundaries.segment_ids.at(side.runs[run].rows.begin, batch), batch};
  }

  [[nodiscard]] FOVEAL_DEVICE u32 home(Key key) const {
    constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15ULL;
    u64 hash = static_cast<u64>(key.id) * kGoldenRatio + static_cast<u64>(key.batch);
    hash = (hash ^ (hash >> 32)) * kGoldenRatio;
    return static_cast<u32>(hash >> 32) % size_;
  }

  [[nodiscard]] FOVEAL_DEVICE int find(Key key) const {
    if (size_ == 0) return -1;
    for (u32 i = home(key);; i = (i + 1) % size_) {
      // Atomics filled the table in L2, bypassing this SM's L1.
      const int occupant = *static_cast<const volatile int*>(&side_.id_table[i]);
      if (occupant < 0 || key_of(side_, occupant) == key) return occupant;
    }
  }

  const Side& side_;
  u32 size_;
};

template <bool kMayHaveIds>
FOVEAL_DEVICE void find_documents(const PlanParams& params, FirstFault& first) {
  const bool two_sides = params.keys.runs != params.queries.runs;
  if (!kMayHaveIds || !params.queries.boundaries.segment_ids.given) {
    read_slots(params.queries, first);
    if (two_sides) read_slots(params.keys, first);
    return;
  }
  find_segments(params.queries, params.shape.batch, first.ids_may_repeat);
  if (two_sides) find_segments(params.keys, params.shape.batch, first.ids_may_repeat);
  __syncthreads();
  if (!two_sides && first.ids_may_repeat == 0) return;
  const IdTable queries(params.queries);
  queries.build(first);
  if (two_sides) {
    queries.pair(params.keys);
    const IdTable keys(params.keys);
    keys.build(first);
    keys.pair(params.queries);
  }
}

/// What the fused pass saves grows with the keys that a query sees, and what it costs does not.
FOVEAL_DEVICE void choose_schedule(const PlanParams& params, int runs) {
  __shared__ float gain;
  if (threadIdx.x == 0) gain = 0;
  __syncthreads();
  float own = 0;
  for (int index = thread_index(); index < runs; index += kPlanThreads) {
    const Run run = params.queries.runs[index];
    const int keys = run.partner < 0 ? 0 : params.keys.runs[run.partner].rows.size();
    const i64 excess = lesser<i64>(keys, params.mask.reach()) - params.offer.fusion_break_even;
    own += static_cast<float>(run.rows.size() * excess);
  }
  own = sum_over_lanes(own, 1, 32);
  if (lane_index() == 0) atomicAdd(&gain, own);
  __syncthreads();
  if (threadIdx.x == 0) *params.offer.chosen = gain > 0 ? Choice::kFused : 0;
}

/// kFewSlots: the call has no segment ids, no schedule to choose and no stored dS.
template <bool kFewSlots = false>
FOVEAL_DEVICE const FirstFault& plan_documents(const PlanParams& params) {
  __shared__ FirstFault first;
  if (threadIdx.x == 0) first.found = first.ids_may_repeat = 0;
  wait_for_earlier_kernels();
  __syncthreads();
  if (params.runs_found == nullptr || *params.runs_found == 0)
    find_documents<!kFewSlots>(params, first);
  __syncthreads();
  const int faulty = first.found;
  if (!kFewSlots && params.offer.chosen != nullptr)
    choose_schedule(params, faulty != 0 ? 0 : *params.queries.run_count);
  if (!kFewSlots && !kMayRing && params.stored_ds.given())
    plan_slabs(params, faulty != 0 ? 0 : *params.keys.run_count);
  if (threadIdx.x == 0) {
    *params.faulty = faulty;
    if (params.runs_found != nullptr) *params.runs_found = 1 - faulty;
    if (params.sink_blocks_done != nullptr) *params.sink_blocks_done = 0;
  }
  if (params.max_logit != nullptr && (faulty != 0 || !params.ring_step.given())) {
    for (int head = thread_index(); head < params.shape.heads; head += kPlanThreads) {
      params.max_logit[head] = faulty != 0 ? not_a_number() : -infinity();
    }
  }
  return first;
}

}  // namespace foveal::gpu
