// Which kernels serve a call. The choice reads shapes and options, never device memory.
#pragma once

#include "gpu/launch/family.h"

namespace foveal::gpu {

/// One launch of an attention kernel, and how it deals the query heads to work items.
struct Launch {
  const Variant* variant = nullptr;
  int heads_per_item = 1;
  int fold_log2 = 0;
  int first_column = 0;  ///< Of dq.

  /// The list's sizes. reserve_work() gives it memory.
  [[nodiscard]] WorkList work_list(const Shape& shape) const;
};

/// For the forward, dq or dbias.
Launch query_launch(Pass pass, const Call& call, const Platform& platform);

/// The planner weighs each document by its tokens, and the host by its count. So the planner's mean
/// is the larger, and must pass this to make the fused pass pay. Under a UserMask it counts
/// visible keys instead.
int planned_break_even(const Call& call, const Variant& fused);

/// Into how many parts the forward splits each item's keys. See KeySplits.
int key_splits(const Call& call, const Launch& forward);

/// In order. Keys are resident in the last launch, and all such launches group heads alike.
using Schedule = std::vector<Launch>;

/// One schedule; or the two passes and then the fused pass, of which the planner takes one.
std::vector<Schedule> backward_schedules(const Call& call, const Platform& platform);

}  // namespace foveal::gpu
