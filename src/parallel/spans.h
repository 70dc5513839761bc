// What a batch's spans show: the work of each query, and the keys that a rank's queries see.
#pragma once

#include <vector>

#include "parallel/placement.h"

namespace foveal::parallel {

/// For each row of a batch that has spans, the keys that its query sees, over all batch rows.
/// `causal` is a call's to choose. This assumes it beside key spans, as in a tree, and else not.
[[nodiscard]] std::vector<i64> count_keys_seen(const Batch& batch);

/// For each rank, the keys that its queries see under both `mask` and the spans that the batch has,
/// in some batch row: global rows, ascending and disjoint.
[[nodiscard]] std::vector<std::vector<Interval>> find_keys_seen(const Placement& placement,
                                                                const Batch& batch,
                                                                const MaskRule& mask);

}  // namespace foveal::parallel
