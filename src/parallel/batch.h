// The documents of an unsharded batch, as host integers.
#pragma once

#include <optional>
#include <vector>

#include "core/mask.h"

namespace foveal::parallel {

/// One list per batch row. A pack is a batch of one.
using Lengths = std::vector<std::vector<i64>>;

struct Batch {
  /// Each document's slot, and how much of it is real. Throws std::invalid_argument.
  Batch(const Lengths& lengths, const std::optional<Lengths>& seqlens);

  Lengths slots;
  std::vector<std::vector<Interval>> documents;  ///< The real rows of each slot.
  int total = 0;                                 ///< Rows of the longest batch row.
};

}  // namespace foveal::parallel
