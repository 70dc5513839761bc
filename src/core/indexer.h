// A validated call of foveal/indexer.h, as the host and kernels see it.
#pragma once

#include "core/mask.h"
#include "core/view.h"

namespace foveal {

enum class IndexerPass : int { top_keys, backward, selected_weights };

struct Indexing {
  static constexpr int kNoKey = -1;

  IndexerPass pass{};
  Shape shape;
  int lists = 0;  ///< Of a query.
  int count = 0;  ///< The entries of a list.
  int key_shift = 0;
  int query_shift = 0;
  bool wide_indices = false;
  View q, k, ranges, indices;
  View per_head;   ///< The indexer's weights, or attention's lse.
  View per_entry;  ///< The scores, their gradient, or the summed weights.
  View dq, dk, dweights;

  [[nodiscard]] FOVEAL_SHARED int heads_per_list() const { return shape.heads / lists; }

  [[nodiscard]] FOVEAL_SHARED Interval keys_of(int batch, int row) const {
    const int first = clamped(*ranges.at<int>(batch, row, 0), 0, shape.k_rows);
    return {first, clamped(*ranges.at<int>(batch, row, 1), first, shape.k_rows)};
  }

  /// How many whole blocks lie in a range.
  [[nodiscard]] FOVEAL_SHARED int blocks_in(Interval keys) const {
    return (keys.end - keys.begin) >> key_shift;
  }

  /// The offset in a block of the key that the indexer scores.
  [[nodiscard]] FOVEAL_SHARED int last_in_block() const { return (1 << key_shift) - 1; }

  /// The row of a block's key, or kNoKey if that is outside the range.
  [[nodiscard]] FOVEAL_SHARED int key_row(Interval keys, i64 block, int offset) const {
    if (block < 0 || block >= shape.k_rows) return kNoKey;
    const i64 row = keys.begin + (block << key_shift) + offset;
    return row < keys.end ? static_cast<int>(row) : kNoKey;
  }
};

/// One list of one query.
struct QueryList {
  int batch;
  int row;
  int list;

  /// Lists are numbered by batch row, then by list, then by query.
  [[nodiscard]] FOVEAL_SHARED static QueryList numbered(const Indexing& call, i64 number) {
    const i64 line = number / call.shape.q_rows;
    return {static_cast<int>(line / call.lists), static_cast<int>(number % call.shape.q_rows),
            static_cast<int>(line % call.lists)};
  }

  template <class T>
  [[nodiscard]] FOVEAL_SHARED T& entry(const View& view, i64 index) const {
    return view.at<T>(batch, row, list)[index * view.column_stride];
  }

  /// The block that an entry names. Those past the last name none.
  [[nodiscard]] FOVEAL_SHARED i64 block(const Indexing& call, i64 index) const {
    if (index >= call.count) return -1;
    const QueryList shared{batch, row >> call.query_shift, list};
    return call.wide_indices ? shared.entry<i64>(call.indices, index)
                             : shared.entry<int>(call.indices, index);
  }
};

}  // namespace foveal
