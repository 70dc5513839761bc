#include "gpu/planner.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>
#include <tuple>

#include "gpu/variants.h"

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
  return a.rows == b.rows && fields(a.cu_seqlens) == fields(b.cu_seqlens) &&
         fields(a.seqlens) == fields(b.seqlens) && fields(a.segment_ids) == fields(b.segment_ids);
}

void reserve_stage(const Call& call, PlanParams& plan, Workspace& workspace) {
  const Shape& shape = call.shape;
  plan.queries.map = call.stage.queries;
  plan.keys.map = call.stage.keys;
  plan.keys_met = call.stage.keys_met;
  if (int* notes = call.stage.segments; notes != nullptr && same(call.queries, call.keys)) {
    plan.runs_found = notes;
    plan.queries.run_count = plan.keys.run_count = notes + 1;
    plan.queries.runs = plan.keys.runs = reinterpret_cast<Run*>(notes) + 1;
  }
  plan.stage.sums = call.stage.sums;
  plan.stage.visits = workspace.take<Visit>(i64{shape.batch} * shape.q_rows);
  if (options_of(call).reads_rows()) {
    plan.stage.query_rows = workspace.take<int>(shape.q_rows);
    plan.stage.key_rows = workspace.take<int>(shape.k_rows);
  }
}

/// Kernels number (row, query head) pairs, and so work items, in 32 bits.
void require_countable(const char* name, i64 rows, int heads) {
  if (rows * heads <= std::numeric_limits<int>::max()) return;
  throw std::invalid_argument(std::string(name) + " has " + std::to_string(rows) + " rows for " +
                              std::to_string(heads) +
                              " query heads; on a GPU their product must be below 2^31");
}

}  // namespace

PlanParams reserve_plan(const Call& call, Workspace& workspace) {
  const Shape& shape = call.shape;
  require_countable("q", i64{shape.batch} * shape.q_rows, shape.heads);
  require_countable("k", i64{shape.batch} * shape.k_rows, shape.heads);
  PlanParams plan{};
  plan.shape = shape;
  plan.mask = call.mask;
  plan.aligns_keys = call.bias.given;
  plan.queries = reserve_side(call.queries, shape.batch, workspace);
  plan.keys = reserve_side(call.keys, shape.batch, workspace);
  if (same(call.queries, call.keys)) plan.keys = plan.queries;
  plan.queries.rows = shape.q_rows;
  plan.keys.rows = shape.k_rows;
  if (call.stage.given()) reserve_stage(call, plan, workspace);
  plan.faulty = workspace.take<int>(1);
  plan.visible_keys = workspace.take<VisibleKeys>(i64{shape.batch} * shape.q_rows);
  return plan;
}

void reserve_work(PlanParams& plan, const Step& step, Workspace& workspace) {
  const bool of_queries = queries_resident(step.pass());
  const Side& side = of_queries ? plan.queries : plan.keys;
  WorkList& work = plan.lists[plan.list_count++];
  work.of_queries = of_queries;
  work.blocks = step.blocks();
  work.block_rows = step.block_rows() >> (of_queries ? step.heads.fold_log2 : 0);
  work.tile_rows = step.tile_rows() >> (of_queries ? 0 : step.heads.fold_log2);
  work.heads = plan.shape.heads / step.heads.per_item;

  const i64 rows = i64{plan.shape.batch} * side.rows;
  const i64 runs = most_runs(side.boundaries, plan.shape.batch);
  const i64 items = std::min(rows, runs + rows / work.block_rows);
  work.queue = workspace.take<Queue>(1);
  work.in_storage_order = workspace.take<Item>(items);
  work.heaviest_first = workspace.take<Item>(items);
  work.first_item = workspace.take<int>(runs);
}

int usable_multiprocessors(const Stream& stream, const Call& call) {
  // A block that holds its multiprocessor to the end would keep a stage's exchange from starting.
  constexpr int kForCommunication = 8;
  const int all = stream.multiprocessors();
  return call.stage.given() ? all - std::min(kForCommunication, all / 16) : all;
}

void launch_plan(const Stream& stream, PlanParams& plan, int multiprocessors) {
  for (WorkList& work : plan.lists) work.blocks *= multiprocessors;
  const PlanKernels& kernels = plan_kernels(stream);
  stream.launch(kernels.documents, {1, kPlanThreads}, &plan);
  stream.launch(kernels.work, {std::max(multiprocessors, kMaxWorkLists + 1), kPlanThreads}, &plan);
}

}  // namespace foveal::gpu
