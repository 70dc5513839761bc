// The producer warps of the sliding pass.
#pragma once

#include "gpu/common/statistics.cuh"
#include "gpu/hopper/pipeline/gathered_tiles.cuh"
#include "gpu/hopper/sliding/layout.cuh"

namespace foveal::gpu::hopper {

/// The scheduler warp also loads Q, dO and out, and brings lse to L2.
FOVEAL_DEVICE void load_queries(const Params& params) {
  constexpr SlidingLayout shared{};
  shared.steps.schedule(params, [&](const Place& place) {
    const Queries queries = shared.steps.queries(params, place);
    const u32 diagonal = lane_index() % kTileHeads * (kTileHeads + 1);  // Each head and token.
    if (queries.has(diagonal))
      asm volatile("prefetch.global.L2 [%0];" ::"l"(queries.in<float>(params.lse, diagonal)));
    const Origin origin{static_cast<int>(queries.strip.batch),
                        static_cast<int>(queries.strip.query_row),
                        static_cast<int>(queries.head(0))};
    const auto load = [&](const auto& pipe, const TensorMap& map) {
      pipe.wait_empty(place.tile);
      pipe.fill(place.tile, map, origin, kTileRows);
    };
    load(shared.q, params.q);
    load(shared.dout, params.dout);
    load(shared.out, params.out);
  });
}

/// Rows and columns past the end become zeros. The GEMMs read a spare slot while this writes it,
/// and give it no weight, so padding must not be in it even for a moment. That rules out TMA.
template <int kColumns>
FOVEAL_DEVICE void copy_keys(Tile<kSlotKeys, kColumns> slots, int slot, const View& view,
                             const Strip& strip, int columns) {
  const u32 token = lane_index() / 4;
  const int first = lane_index() % 4 * 8;
  const int limit = (strip.keys >> token & 1) != 0 ? columns - first : 0;
  const auto* source = view.at<Element>(strip.batch, strip.key_row + token, strip.kv_head) + first;
  const u32 target = slots.offset + slot * kStripBytes + token * 128 + (2 * first ^ 16 * token);
  FOVEAL_UNROLL
  for (int column = 0; column < kColumns; column += 32) {
    asm volatile(
        "{ .reg .pred p; setp.ge.s32 p, %2, %3; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::
            "r"(shared_address(target ^ (2 * column % 128)) +
                column / kPanelColumns * slots.kPanelBytes),
        "l"(source + column), "r"(column), "r"(limit)
        : "memory");
  }
}

/// The keys that this lane's token sees, counted from the window's first.
FOVEAL_DEVICE Interval visible_keys(const Params& params, const Strip& strip) {
  const u32 token = lane_index() / 4;
  const int first =
      static_cast<int>(strip.key_row) - kStripTokens * (kWindowStrips - 1 - params.strips_ahead);
  const VisibleKeys* row =
      params.visible_keys + (strip.batch * params.shape.q_rows + strip.query_row + token);
  const int2 keys =
      (strip.queries >> token & 1) != 0 ? __ldg(reinterpret_cast<const int2*>(&row->band)) : int2{};
  return keys.x < keys.y ? Interval{keys.x - first, keys.y - first} : Interval{};
}

/// SlidingLayout::visible() for those keys, in the order of the slots.
FOVEAL_DEVICE u64 visible_scores(Interval keys, int newest_slot) {
  const auto before = [](u32 key) {
    return u64{1} << (key / 8 * 2 + clamped(static_cast<int>(key % 8) - thread_column(), 0, 2));
  };
  const u64 bits = before(keys.end) - before(keys.begin);
  const int turn = 2 * place_in_window(0, newest_slot);
  return bits >> turn | bits << (2 * kSlots - turn);
}

/// A loader warp's main loop: each step's new keys, and each tile's mask.
FOVEAL_DEVICE void load_keys(const Params& params) {
  constexpr SlidingLayout shared{};
  shared.steps.each_tile(params, [&](const Place& place) {
    shared.steps.await(place.step);
    const Interval visible = visible_keys(params, shared.steps.queries(params, place).strip);
    shared.slots.wait_empty(place.tile);
    shared.visible(place.tile, lane_index() / 4) = visible_scores(visible, place.newest);
    const int strips = place.tile == 0 ? 1 + kEarlyStrips : place.first == 0 ? 1 : 0;
#pragma unroll 1
    for (int age = 0, slot = place.newest; age < strips;
         ++age, slot = (slot > 0 ? slot : kSlots) - 1) {
      const Strip strip = shared.steps.entering(place.step - age);
      copy_keys(shared.k, slot, params.k_rows, strip, params.shape.dim);
      copy_keys(shared.v, slot, params.v_rows, strip, params.shape.dim_v);
    }
    arrive_with_copies(shared.ready.full(place.tile));
    shared.ready.full(place.tile).arrive();
    if (place.tile == 0) finish_copies();  // Later strips overwrite the earliest ones.
  });
  finish_copies();
}

/// The offset of 16 bytes of a row of a tile.
template <int kColumns>
FOVEAL_DEVICE u32 piece_of(Tile<kTileRows, kColumns> tile, u32 row, u32 piece) {
  const u32 first = tile.offset + row * 128 + row % 8 * 16;
  return (first ^ piece % 8 * 16) + piece / 8 * tile.kPanelBytes;
}

template <int kColumns>
FOVEAL_DEVICE void zero_row(Tile<kTileRows, kColumns> tile, u32 row) {
  FOVEAL_UNROLL
  for (u32 piece = 0; piece < kColumns / 8; ++piece)
    shared_at<uint4>(piece_of(tile, row, piece)) = {0, 0, 0, 0};
}

FOVEAL_DEVICE float dot_with_output(u32 tile, u32 row) {
  constexpr SlidingLayout shared{};
  const auto dout = shared.dout.tile(tile);
  const auto out = shared.out.acquire(tile);
  constexpr int kInFlight = kLoaderRegisters >= 72 ? 8 : kLoaderRegisters >= 48 ? 2 : 1;
  float sum = 0;
#pragma unroll kInFlight
  for (u32 piece = 0; piece < kDimV / 8; ++piece) {
    const uint4 a = shared_at<uint4>(piece_of(dout, row, piece));
    const uint4 b = shared_at<uint4>(piece_of(out, row, piece));
    sum += add_dots(0, a, b);
  }
  return sum;
}

/// The main loop of two warps, with a thread for each row of a tile. They write its statistics, and
/// zero the rows past its document or its group, which may hold NaN.
FOVEAL_DEVICE void make_statistics(const Params& params) {
  constexpr SlidingLayout shared{};
  const u32 row = threadIdx.x % kTileRows;
  shared.steps.each_tile(params, [&](const Place& place) {
    const u32 tile = place.tile;
    shared.q.wait_full(tile);
    const Queries queries = shared.steps.queries(params, place);
    const bool real = queries.has(row);
    const auto read = [&](const View& view) { return __ldg(queries.in<float>(view, row)); };
    const float lse = real ? read(params.lse) : -infinity();
    shared.dout.wait_full(tile);
    const float dot = dot_with_output(tile, row);
    const float dlse = real && params.dlse.data != nullptr ? read(params.dlse) : 0.0F;
    const RowStatistics statistics = row_statistics(lse, dot, dlse);
    shared.statistics_of(tile, row) = statistics;
    shared.out.release(tile);
    if (!real) {
      zero_row(shared.q.tile(tile), row);
      zero_row(shared.dout.tile(tile), row);
      fence_async_proxy();
    }
    shared.ready.full(tile).arrive();
    if (params.sink == nullptr) return;
    const Strip strip = queries.strip;
    const u32 token = strip.batch * params.shape.q_rows + strip.query_row + row / kTileHeads;
    const u32 index = params.statistics_rows.index(token, queries.head(row));
    if (real && strip.owned) params.statistics[index] = statistics;  // For dsink.
  });
}

}  // namespace foveal::gpu::hopper
