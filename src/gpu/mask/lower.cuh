// Lowers the caller's mask to a MaskPlan. No other kernel depends on its strides or its values'
// range, nor, in a ring step, on its global rows.
#pragma once

#include "gpu/mask/params.h"
#include "gpu/mask/read.cuh"

namespace foveal::gpu {

/// Gathers an Extent from intervals.
class Extents {
 public:
  FOVEAL_DEVICE void add(Extent more) {
    if (!more.hull.empty()) {
      hull_ = {lesser(hull_.begin, more.hull.begin), greater(hull_.end, more.hull.end)};
    }
    core_ = {greater(core_.begin, more.core.begin), lesser(core_.end, more.core.end)};
  }

  FOVEAL_DEVICE void add(Interval rows) { add(Extent{rows, rows}); }

  [[nodiscard]] FOVEAL_DEVICE Extent own() const {
    return {{lesser(hull_.begin, hull_.end), hull_.end},
            {lesser(core_.begin, core_.end), core_.end}};
  }

  /// Over each `lanes` neighbouring lanes, a power of two. The whole warp calls this.
  [[nodiscard]] FOVEAL_DEVICE Extent over(int lanes) {
    for (int bit = 1; bit < lanes; bit *= 2) {
      const auto other = [&](int x) { return __shfl_xor_sync(kAllLanes, x, bit); };
      hull_ = {lesser(hull_.begin, other(hull_.begin)), greater(hull_.end, other(hull_.end))};
      core_ = {greater(core_.begin, other(core_.begin)), lesser(core_.end, other(core_.end))};
    }
    return own();
  }

 private:
  Interval hull_{kNoRow, 0};
  Interval core_{0, kNoRow};
};

/// kNoRow if it has none.
FOVEAL_DEVICE int global_row_of(const Side& side, int row) {
  const int global = side.map.takes_part(row) ? side.map.global(row) : kNoRow;
  return global < side.boundaries.rows ? global : kNoRow;
}

FOVEAL_DEVICE void put_in_order(Interval& first, Interval& second) {
  if (first.empty() || second.empty()) return;
  const Interval early = first.begin <= second.begin ? first : second;
  const Interval late = first.begin <= second.begin ? second : first;
  const Interval both{early.begin, greater(early.end, late.end)};
  first = late.begin <= early.end ? both : early;
  second = late.begin <= early.end ? both : late;
}

/// A thread for each row.
FOVEAL_DEVICE void lower_spans(const MaskParams& params, bool of_queries) {
  const Spans& spans = of_queries ? params.user_mask.queries : params.user_mask.keys;
  if (spans.count == 0) return;
  const SpanArray& given = of_queries ? params.given.query : params.given.key;
  const Side& own = of_queries ? params.queries : params.keys;
  const Side& other = of_queries ? params.keys : params.queries;
  const int groups = ceil_div(own.rows, int{Spans::kGroupRows});
  const i64 threads = i64{params.shape.batch} * groups * Spans::kGroupRows;
  for (i64 first = i64{blockIdx.x} * kMaskThreads; first < threads;
       first += i64{gridDim.x} * kMaskThreads) {
    const i64 group = (first + thread_index()) / Spans::kGroupRows;
    const i64 batch = group / groups;
    const int row =
        static_cast<int>(group % groups) * Spans::kGroupRows + thread_index() % Spans::kGroupRows;
    const bool real = batch < params.shape.batch && row < own.rows;
    const int source = !real ? kNoRow : of_queries ? row : global_row_of(own, row);
    Interval found[2];
    FOVEAL_UNROLL
    for (int n = 0; n < 2; ++n) {
      if (source == kNoRow || n >= given.count) continue;
      found[n] = other.map.local(given.at(batch, source, n, other.boundaries.rows));
    }
    put_in_order(found[0], found[1]);
    FOVEAL_UNROLL
    for (int n = 0; n < 2; ++n) {
      if (n >= spans.count) break;
      Extents extents;
      if (real) {
        spans.rows[(batch * own.rows + row) * spans.count + n] = found[n];
        extents.add(found[n]);
      }
      const Extent extent = extents.over(Spans::kGroupRows);
      if (real && row % Spans::kGroupRows == 0) spans.groups[group * spans.count + n] = extent;
    }
  }
}

/// One bit for each of four bytes that is not 0.
FOVEAL_DEVICE u32 nonzero_bytes(u32 bytes) {
  const u32 highs = (((bytes & 0x7f7f7f7fU) + 0x7f7f7f7fU) | bytes) & 0x80808080U;
  return highs * 0x00204081U >> 28;
}

/// The bits of 32 local keys from `first`, in the row of booleans at `row`.
FOVEAL_DEVICE u32 packed_word(const MaskParams& params, const unsigned char* row, int first) {
  const i64 stride = params.given.booleans.key_stride;
  if (stride == 0) return *row != 0 ? ~0U : 0;
  const Side& keys = params.keys;
  const int count = lesser(keys.rows - first, 32);
  const int begin = global_row_of(keys, first);
  const bool adjacent =
      begin != kNoRow && global_row_of(keys, first + count - 1) == begin + count - 1;
  u32 word = 0;
  if (adjacent && count == 32 && stride == 1 && reinterpret_cast<u64>(row + begin) % 16 == 0) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint4 bytes = __ldg(reinterpret_cast<const uint4*>(row + begin) + half);
      word |= (nonzero_bytes(bytes.x) | nonzero_bytes(bytes.y) << 4 | nonzero_bytes(bytes.z) << 8 |
               nonzero_bytes(bytes.w) << 12)
              << 16 * half;
    }
    return word;
  }
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const int key = adjacent ? begin + i : global_row_of(keys, first + i);
    if (key != kNoRow && __ldg(row + key * stride) != 0) word |= 1U << i;
  }
  return word;
}

/// A thread for each word.
FOVEAL_DEVICE void pack_booleans(const MaskParams& params) {
  const MaskBits& bits = params.user_mask.bits;
  if (bits.words == nullptr) return;
  const BiasShape& shape = params.given.shape;
  const int row_words = bits.last_word + 1;
  const i64 words = i64{shape.batch} * shape.heads * shape.q_rows * row_words;
  for (i64 word = i64{blockIdx.x} * kMaskThreads + thread_index(); word < words;
       word += i64{gridDim.x} * kMaskThreads) {
    const auto row = static_cast<u32>(word / row_words);
    const u32 table = row / shape.q_rows;
    const auto* booleans = static_cast<const unsigned char*>(params.given.booleans.data) +
                           params.given.booleans.offset(table / shape.heads, table % shape.heads,
                                                        row % shape.q_rows, 0);
    bits.words[word] =
        packed_word(params, booleans, 32 * static_cast<int>(word - i64{row} * row_words));
  }
}

}  // namespace foveal::gpu
