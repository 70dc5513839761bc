#include "gpu/launch/planner.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>

#include "gpu/mask/planner.h"
#include "gpu/plan/dense_work.h"
#include "gpu/select/planner.h"

namespace foveal::gpu {
namespace {

i64 most_runs(const Boundaries& boundaries, int batch) {
  return boundaries.segment_ids.given ? i64{batch} * boundaries.rows : boundaries.slots;
}

Side reserve_side(const Boundaries& boundaries, int batch, Workspace& workspace) {
  const i64 runs = most_runs(boundaries, batch);
  Side side{};
  side.boundaries = boundaries;
  side.runs = workspace.take<Run>(runs);
  side.run_count = workspace.take<int>(1);
  side.id_table = workspace.take<int>(boundaries.segment_ids.given ? 2 * runs : 0);
  return side;
}

bool same(const Boundaries& a, const Boundaries& b) {
  const auto fields = [](const IndexArray& x) {
    return std::tie(x.data, x.batch_stride, x.stride, x.wide, x.given);
  };
  return a.rows == b.rows && a.slot_rows == b.slot_rows &&
         fields(a.cu_seqlens) == fields(b.cu_seqlens) && fields(a.seqlens) == fields(b.seqlens) &&
         fields(a.segment_ids) == fields(b.segment_ids);
}

void reserve_ring_step(const Call& call, PlanParams& plan, Workspace& workspace) {
  const Shape& shape = call.shape;
  plan.queries.map = call.ring_step.queries;
  plan.keys.map = call.ring_step.keys;
  plan.keys_met = call.ring_step.keys_met;
  if (int* notes = call.ring_step.segments; notes != nullptr && same(call.queries, call.keys)) {
    plan.runs_found = notes;
    plan.queries.run_count = plan.keys.run_count = notes + 1;
    plan.queries.runs = plan.keys.runs = reinterpret_cast<Run*>(notes) + 1;
  }
  plan.ring_step.accumulator = call.ring_step.accumulator;
  plan.ring_step.corrections = call.ring_step.corrections;
  plan.ring_step.carries = workspace.take<RowCarry>(i64{shape.batch} * shape.q_rows);
  if (call.reads_rows()) {
    plan.ring_step.query_rows = workspace.take<int>(shape.q_rows);
    plan.ring_step.key_rows = workspace.take<int>(shape.k_rows);
  }
}

/// Kernels number (row, query head) pairs, and so work items, in 32 bits.
void require_countable(const char* name, i64 rows, int heads) {
  if (rows * heads <= std::numeric_limits<int>::max()) return;
  throw std::invalid_argument(std::string(name) + " has " + std::to_string(rows) + " rows for " +
                              std::to_string(heads) +
                              " query heads; on a GPU their product must be below 2^31");
}

/// An item takes a thread about a thousand instructions, so an SM should make only a few warps'
/// worth. Half of the SMs are left for the rows.
int list_blocks_log2(const PlanParams& plan, int sms) {
  constexpr i64 kItemsPerBlock = 96;
  i64 items = 0;
  for (const WorkList& work : std::span(plan.lists).first(plan.list_count)) {
    const Side& side = work.of_queries ? plan.queries : plan.keys;
    items = std::max(items, i64{plan.shape.batch} * ceil_div(side.rows, work.block_rows));
  }
  const i64 most = std::max(sms / 2 / std::max(plan.list_count, 1), 1);
  const auto blocks =
      static_cast<u32>(std::clamp<i64>(items * plan.splits.count / kItemsPerBlock, 1, most));
  return std::countr_zero(std::bit_floor(blocks));
}

/// Whether finding the documents is so quick that every block can do it for itself.
bool has_few_slots(const PlanParams& plan) {
  const Boundaries& side = plan.queries.boundaries;
  return !side.segment_ids.given && side.slots <= kPlanThreads && !plan.ring_step.given() &&
         plan.offer.chosen == nullptr && !plan.stored_ds.given();
}

/// All that a dense call keeps of a plan. Each field starts as zeros.
struct DenseCounters {
  int faulty;
  u32 sink_blocks_done;
  Queue queues[kMaxWorkLists];  // NOLINT(modernize-avoid-c-arrays): it lies in device memory.
};

/// Zeroes a dense call's counters, if it needs any. Up to two items for each block need none: their
/// order is fixed, with the lightest first item followed by the heaviest second one.
void launch_reset(const Launcher& launcher, PlanParams& plan, bool counts_sinks) {
  const Shape& shape = plan.shape;
  auto* counters = reinterpret_cast<DenseCounters*>(plan.faulty);
  plan.sink_blocks_done = &counters->sink_blocks_done;
  Queue* queue = std::begin(counters->queues);
  bool counts = counts_sinks;
  for (WorkList& work : std::span(plan.lists).first(plan.list_count)) {
    const i64 blocks = ceil_div(work.of_queries ? shape.q_rows : shape.k_rows, work.block_rows);
    if (blocks * shape.batch * plan.splits.count * work.heads <= 2 * i64{work.blocks}) continue;
    work.queue = queue++;
    counts = true;
  }
  if (!counts && plan.max_logit == nullptr) return;
  const ResetParams params{reinterpret_cast<u32*>(counters), sizeof(DenseCounters) / sizeof(u32),
                           plan.max_logit, shape.heads};
  launcher.launch(kPlan, "foveal_reset", {1, 32}, &params);
}

}  // namespace

PlanParams reserve_plan(const Call& call, bool dense, Workspace& workspace) {
  const Shape& shape = call.shape;
  require_countable("q", i64{shape.batch} * shape.q_rows, shape.heads);
  require_countable("k", i64{shape.batch} * shape.k_rows, shape.heads);
  PlanParams plan{};
  plan.shape = shape;
  plan.mask = call.mask;
  plan.dense = dense;
  if (dense) {
    plan.faulty = reinterpret_cast<int*>(workspace.take<DenseCounters>(1));
    return plan;
  }
  plan.invariant = call.invariant;
  plan.aligns_keys = call.bias.given && !call.invariant;
  plan.queries = reserve_side(call.queries, shape.batch, workspace);
  plan.keys = reserve_side(call.keys, shape.batch, workspace);
  if (same(call.queries, call.keys)) {
    plan.keys = plan.queries;
    plan.shares_items = call.mask.keep_first == 0 && !call.ring_step.given() && !call.invariant;
  }
  plan.queries.rows = shape.q_rows;
  plan.keys.rows = shape.k_rows;
  if (call.ring_step.given()) reserve_ring_step(call, plan, workspace);
  plan.hides_more = call.user_mask.given() || call.selection.given();
  if (call.user_mask.given()) plan.user_mask = reserve_mask(call, workspace);
  if (call.selection.given()) {
    plan.select = reserve_selection(call, workspace);
    plan.shares_items = false;
  }
  plan.faulty = workspace.take<int>(1);
  plan.visible_keys = workspace.take<VisibleKeys>(i64{shape.batch} * shape.q_rows);
  return plan;
}

void reserve_work(PlanParams& plan, WorkList work, Workspace& workspace) {
  if (plan.dense) {
    plan.lists[plan.list_count++] = work;
    return;
  }
  const Side& side = work.of_queries ? plan.queries : plan.keys;
  const i64 rows = i64{plan.shape.batch} * side.rows;
  const i64 runs = most_runs(side.boundaries, plan.shape.batch);
  const i64 partial = plan.invariant ? 2 * runs : runs;
  const i64 items =
      std::min(rows, partial + ceil_div<i64>(side.rows, work.block_rows) * plan.shape.batch) *
      plan.splits.count;
  work.queue = workspace.take<Queue>(1);
  work.in_storage_order = workspace.take<Item>(items);
  work.heaviest_first = workspace.take<Item>(items);
  work.first_item = workspace.take<int>(runs);
  if (plan.select.given.given()) {
    reserve_gathers(plan, work, most_runs(plan.queries.boundaries, plan.shape.batch), items,
                    workspace);
  } else if (plan.hides_more) {
    work.tile_lists = reserve_tile_lists(plan, work, workspace);
  }
  plan.lists[plan.list_count++] = work;
}

void launch_plan(const Launcher& launcher, const Call& call, PlanParams& plan, bool counts_sinks) {
  const int sms = launcher.usable_sms();
  for (WorkList& work : plan.lists) work.blocks *= sms;
  if (plan.dense) return launch_reset(launcher, plan, counts_sinks);
  plan.list_blocks_log2 = list_blocks_log2(plan, sms);
  const Helper& helper = plan.ring_step.given() ? kRingPlan : kPlan;
  const bool prints = launcher.gpu().can_print;
  const Grid grid{std::max(sms, (plan.list_count << plan.list_blocks_log2) + 1), kPlanThreads};
  if (prints && has_few_slots(plan)) {
    launcher.launch(helper, "foveal_plan_slots", grid, &plan);
  } else {
    launcher.launch(helper, prints ? "foveal_plan_documents" : "foveal_plan_documents_silently",
                    {1, kPlanThreads}, &plan);
    if (plan.hides_more && plan.offer.chosen != nullptr) launch_mask_choice(launcher, call, plan);
    launcher.launch(helper, "foveal_plan_work", grid, &plan);
  }
  if (call.user_mask.given()) launch_mask_plan(launcher, call, plan);
  if (call.selection.given()) launch_select_plan(launcher, plan);
}

}  // namespace foveal::gpu
