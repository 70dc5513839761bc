// Chooses the backward's schedule for a UserMask, from a sample of its pairs.
#pragma once

#include "gpu/mask/params.h"
#include "gpu/mask/read.cuh"
#include "gpu/plan/rows.cuh"

namespace foveal::gpu {

FOVEAL_DEVICE bool shows(const UserMask& mask, const Shape& shape, int batch, int head, int query,
                         int key) {
  if (mask.has_booleans) {
    const auto* booleans = static_cast<const unsigned char*>(mask.booleans.data);
    return booleans[mask.booleans.offset(batch, head, query, key)] != 0;
  }
  bool seen = mask.query.count == 0;
  for (int n = 0; n < mask.query.count; ++n) {
    seen |= holds(mask.query.at(batch, query, n, shape.k_rows), key);
  }
  return seen && (mask.key.count == 0 || holds(mask.key.at(batch, key, 0, shape.q_rows), query));
}

constexpr int kLanesPerKey = 4;
constexpr int kSampledKeys = kPlanThreads / kLanesPerKey;

/// Estimates how many queries see a key. The block's keys lie evenly, and so do each one's queries.
FOVEAL_DEVICE float queries_of_sampled_key(const MaskParams& params) {
  constexpr int kPerLane = 8;
  constexpr int kSamples = kLanesPerKey * kPerLane;
  const Shape& shape = params.shape;
  const u32 number = threadIdx.x / kLanesPerKey;
  const u32 jitter = number * 0x9e3779b9U >> 24;  // In 256ths of a step, against periodic masks.
  const i64 flat_row =
      i64{shape.batch} * shape.k_rows * (number * 256 + jitter) / kSampledKeys / 256;
  const int batch = static_cast<int>(flat_row / shape.k_rows);
  const int key = static_cast<int>(flat_row % shape.k_rows);
  const RowDocument document = document_of(params.keys, params.queries, batch, key);
  Interval queries;
  if (document.found) queries = params.mask.queries_seeing(key, document.partner, document.own);
  const int head = static_cast<int>(number % shape.heads);
  float seen = 0;
  FOVEAL_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    const i64 place = (i * kLanesPerKey + thread_index() % kLanesPerKey) * 256 + jitter;
    const int query = queries.begin + static_cast<int>(queries.size() * place / kSamples / 256);
    if (!queries.empty() && shows(params.given, shape, batch, head, query, key)) seen += 1;
  }
  return sum_over_lanes(seen, 1, kLanesPerKey) / kSamples * static_cast<float>(queries.size());
}

/// By one block.
FOVEAL_DEVICE void choose_for_mask(const MaskParams& params) {
  __shared__ float mean;
  __shared__ float most;
  if (threadIdx.x == 0) mean = most = 0;
  const float queries = queries_of_sampled_key(params);
  const float sum_in_warp = sum_over_lanes(queries, kLanesPerKey, 32);
  const float most_in_warp = max_over_lanes(queries, kLanesPerKey, 32);
  __syncthreads();
  if (lane_index() == 0) {
    atomicAdd(&mean, sum_in_warp / kSampledKeys);
    atomic_max(&most, most_in_warp);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;

  const Shape& shape = params.shape;
  const Offer& offer = params.offer;
  const i64 pairs = static_cast<i64>(mean) * shape.k_rows;  // Of one head and batch row.
  const bool fuses = pairs > i64{offer.fusion_break_even} * shape.q_rows;
  const i64 heaviest = static_cast<i64>(most) * offer.whole_heads * offer.block_rows;
  const i64 share_of_block = pairs * shape.batch * shape.heads / params.lists[0].blocks;
  const bool outlasts = 5 * heaviest > 4 * share_of_block;
  *offer.chosen = (fuses ? Choice::kFused : 0) + (outlasts ? Choice::kSplitHeads : 0);
}

}  // namespace foveal::gpu
