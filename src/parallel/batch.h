// The documents and spans of an unsharded batch, as host integers.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "core/mask.h"

namespace foveal::parallel {

/// One list per batch row. A pack is a batch of one.
using Lengths = std::vector<std::vector<i64>>;

/// Of one batch row, with an entry for each of its rows. A side that was not given is empty.
struct Spans {
  std::vector<std::array<Interval, 2>> query;  ///< Disjoint.
  std::vector<Interval> key;
};

struct Batch {
  /// Each document's slot, and how much of it is real. Throws std::invalid_argument.
  Batch(const Lengths& lengths, const std::optional<Lengths>& seqlens);

  /// From contiguous `query` [rows, total, 1 or 2, 2] and `key` [rows, total, 2], whose values may
  /// be anything. One of them may be empty. One row of spans, or of documents, serves all batch
  /// rows. Throws std::invalid_argument.
  [[nodiscard]] Batch with_spans(i64 rows, std::span<const int> query,
                                 std::span<const int> key) const;

  Lengths slots;
  std::vector<std::vector<Interval>> documents;  ///< The real rows of each slot.
  int total = 0;                                 ///< Rows of the longest batch row.
  std::vector<Spans> spans;                      ///< Empty if the host does not know any.
};

}  // namespace foveal::parallel
