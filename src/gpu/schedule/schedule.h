// Which kernels serve a call. The choice reads shapes and options, never device memory.
#pragma once

#include "gpu/schedule/family.h"

namespace foveal::gpu {

/// One launch of an attention kernel, and how it deals the query heads to work items.
struct Launch {
  const Variant* variant = nullptr;
  int heads_per_item = 1;
  int fold_log2 = 0;
  int first_column = 0;  ///< Of dq.
  /// With `select`: if not 0, items are of this many queries. A pass with resident keys then
  /// scatters its results to the keys that they name.
  int item_queries = 0;
  StoredDs stored_ds{};  ///< Its sizes, if the launch stores dS or loads it.

  /// The list's sizes. reserve_work() gives it memory.
  [[nodiscard]] WorkList work_list(const Call& call) const;
};

/// For the forward, dq or dbias.
Launch query_launch(Pass pass, const Call& call, const Platform& platform);
Launch query_launch(const Call& call, const Variant* variant);

/// For a pass with resident keys, whose items have that many query heads.
Launch key_launch(const Variant* variant, int heads);

/// Into how many parts the forward splits each item's keys. See KeySplits.
int key_splits(const Call& call, const Launch& forward);

/// The launches for dq, and then those with resident keys, which all group heads alike. They run in
/// this order, unless dq is made from stored dS.
using Schedule = std::vector<Launch>;

/// If there are several, the planner takes one.
std::vector<Schedule> backward_schedules(const Call& call, const Platform& platform);

/// What the planner needs to choose among them. The caller sets `chosen` and `statistics_rows`.
Offer offer_of(const Call& call, const std::vector<Schedule>& schedules);

/// The value of Choice::schedule that stands for it.
int number_of(const Schedule& schedule, const Offer& offer);

}  // namespace foveal::gpu
