#include "gpu/hopper/sliding/tilings.h"

#include <algorithm>

namespace foveal::gpu::hopper {
namespace {

Tiling tiling(int dim, int dim_v, int query_stages, Sliding sliding) {
  Tiling t{};
  t.pass = Pass::sliding;
  t.dim = dim;
  t.dim_v = dim_v;
  t.warpgroups = 3;
  t.tile_rows = kStripTokens * kTileHeads;
  t.score_stages = t.value_stages = query_stages;
  t.sliding = sliding;
  return t;
}

/// Of one side of the window.
i64 keys_within_chunk(const MaskRule& mask, i64 side) {
  return mask.chunk > 0 ? std::min(side, mask.chunk - 1) : side;
}

i64 strips_of(i64 keys) { return ceil_div<i64>(keys, kStripTokens); }

bool is_plain(Options options) {
  return !options.any() && !options.ring && !options.mask && !options.select;
}

/// The pass computes a whole window and whole tiles of heads, whatever the call has of them. Two
/// passes take as long for a window of 40 keys, and longer in step with it. At head sizes 80 and 96
/// they have narrower kernels than it has.
bool pays(const Call& call) {
  const int size = std::max(call.shape.dim, call.shape.dim_v);
  const i64 break_even = 64 < size && size <= 96 ? 80 : 40;
  const int group = call.shape.group();
  const int padded = ceil_div(group, kTileHeads) * kTileHeads;
  return group * (200 + call.mask.reach()) > padded * (200 + break_even);
}

/// Each block takes a window's steps beyond its share, as does each document with more keys than
/// queries.
bool is_large(const Shape& shape) {
  constexpr i64 kFewestTokens = 1 << 15;
  return shape.q_rows == shape.k_rows &&
         i64{shape.batch} * shape.k_rows * shape.kv_heads >= kFewestTokens;
}

}  // namespace

std::vector<Tiling> sliding_tilings(Options options) {
  if (!is_plain(options)) return {};
  // D, Dv; stages of Q and dO; scorers, slots, scored keys, columns of dq, stages of out.
  return {tiling(64, 64, 4, {2, 20, 80, 64, 4}), tiling(128, 128, 3, {1, 18, 72, 128, 1}),
          tiling(192, 128, 2, {1, 18, 48, 64, 1})};
}

/// An item has 96 tokens. Larger heads leave no shared memory for two stages of its keys.
std::vector<Alternative> strip_forwards(Options options) {
  if (!is_plain(options) || options.fp8) return {};
  Tiling t{};
  t.pass = Pass::forward;
  t.dim = t.dim_v = 64;
  t.warpgroups = 3;
  t.tile_rows = 96 + kSlidingReach;
  t.score_stages = t.value_stages = 2;
  t.resident_stages = 3;
  t.sliding.scored_keys = kSlidingReach + 2 * kStripTokens;
  return {{t, "-strips", {}}};
}

i64 keys_behind(const MaskRule& mask) { return keys_within_chunk(mask, mask.left); }

i64 keys_ahead(const MaskRule& mask) {
  return mask.causal ? 0 : keys_within_chunk(mask, mask.right);
}

i64 strips_ahead(const MaskRule& mask) { return strips_of(keys_ahead(mask)); }

bool slides(const Call& call) {
  const MaskRule& mask = call.mask;
  if (call.precise || call.dv_in_dk || mask.keep_first > 0) return false;
  return strips_of(keys_behind(mask)) + strips_ahead(mask) <= kSlidingReach / kStripTokens &&
         pays(call) && (call.invariant || is_large(call.shape));
}

bool takes_strips(const Call& call) {
  constexpr i64 kFewestTokens = 1 << 15;  // With fewer, its long items leave SMs idle.
  const Shape& shape = call.shape;
  const MaskRule& mask = call.mask;
  // Counted once for each eight heads. Batch rows with few queries would not fill the warpgroups.
  const i64 tokens = i64{shape.batch} * shape.q_rows * (shape.heads / kTileHeads);
  return shape.group() % kTileHeads == 0 && mask.keep_first == 0 &&
         keys_behind(mask) + keys_ahead(mask) <= kSlidingReach &&
         (call.invariant || (shape.q_rows >= 4 * kStripTokens && tokens >= kFewestTokens));
}

}  // namespace foveal::gpu::hopper
