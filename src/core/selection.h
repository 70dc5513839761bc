// The `select` argument, as back ends see it: for each query, a list of the blocks of keys it sees.
//
// Like a UserMask it only hides pairs, and the rule for ring steps that leave keys out is the same.
// In a ring step the lists belong to local query rows, and name global key rows: a document's rows
// are global there, so RowMap::local() of keys() gives the named keys that the step holds.
#pragma once

#include "core/basics.h"
#include "core/mask.h"

namespace foveal {

/// int32 or int64 [batch, list, group, count], with strides in elements. Its values may be
/// anything. A CPU refuses a list that names a key twice, and a GPU need only stay in bounds.
struct KeySelection {
  static constexpr int kMaxBlock = 128;

  const void* data = nullptr;
  i64 batch_stride = 0;
  i64 list_stride = 0;
  i64 group_stride = 0;  ///< 0 if there is one group.
  i64 entry_stride = 0;
  int groups = 0;       ///< 1, or one for each key head; 0 if there is no selection.
  int count = 0;        ///< Entries in each list. With 0, no key is visible.
  int key_shift = 0;    ///< log2 of key_block().
  int query_shift = 0;  ///< log2 of query_block().
  bool wide = false;

  [[nodiscard]] FOVEAL_SHARED bool given() const { return groups > 0; }
  [[nodiscard]] FOVEAL_SHARED int key_block() const { return 1 << key_shift; }
  [[nodiscard]] FOVEAL_SHARED int query_block() const { return 1 << query_shift; }

  /// Where the list of a row of q starts. Rows of different documents may share one.
  [[nodiscard]] FOVEAL_SHARED i64 list(i64 batch, int row, int kv_head) const {
    return batch * batch_stride + (row >> query_shift) * list_stride + kv_head * group_stride;
  }

  [[nodiscard]] FOVEAL_SHARED i64 index(i64 list, int entry) const {
    const i64 offset = list + entry * entry_stride;
    return wide ? static_cast<const i64*>(data)[offset] : static_cast<const int*>(data)[offset];
  }

  /// How many indices name a key of a document with these real key rows.
  [[nodiscard]] FOVEAL_SHARED int blocks(Interval document) const {
    return static_cast<int>((i64{document.size()} + key_block() - 1) >> key_shift);
  }

  /// The rows that an index names. They lie in the document, and are empty if the index is
  /// negative or past its end.
  [[nodiscard]] FOVEAL_SHARED Interval keys(i64 index, Interval document) const {
    if (index < 0 || index >= blocks(document)) return {document.begin, document.begin};
    const int begin = document.begin + (static_cast<int>(index) << key_shift);
    return {begin, begin + lesser(key_block(), document.end - begin)};
  }

  /// The index that names a key row of the document.
  [[nodiscard]] FOVEAL_SHARED int index_of(int row, Interval document) const {
    return (row - document.begin) >> key_shift;
  }
};

}  // namespace foveal
