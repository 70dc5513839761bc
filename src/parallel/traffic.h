// Which keys each rank needs from each other, under one mask and the batch's spans.
#pragma once

#include <vector>

#include "parallel/placement.h"

namespace foveal::parallel {

class Traffic {
 public:
  /// Keeps a reference to `placement`.
  Traffic(const Placement& placement, const Batch& batch, const MaskRule& mask);

  /// The rows of `owner` that some query of `receiver` sees, in some batch row.
  [[nodiscard]] Runs needed(int receiver, int owner) const;

  /// Each d > 0 for which some rank r needs keys of rank r - d, around the ring. Ascending.
  [[nodiscard]] std::vector<int> distances() const;

 private:
  const Placement& placement_;
  std::vector<std::vector<Interval>> seen_;  ///< By rank: global rows, ascending and disjoint.
};

/// For documents that are not known yet: a mask that, on one document of all the rows, shows
/// whatever `mask` can show on any documents.
[[nodiscard]] MaskRule enclosing(const MaskRule& mask);

}  // namespace foveal::parallel
