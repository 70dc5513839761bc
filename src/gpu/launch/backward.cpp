#include "gpu/launch/backward.h"

#include <algorithm>
#include <span>

#include "gpu/launch/attention.h"
#include "gpu/launch/bias_gradient.h"
#include "gpu/launch/planner.h"
#include "gpu/launch/rowwise.h"
#include "gpu/launch/statistics.h"
#include "gpu/schedule/accumulators.h"
#include "gpu/schedule/dense.h"
#include "gpu/schedule/selection_schedule.h"

namespace foveal::gpu {
namespace {

i64 query_rows(const Shape& shape) { return i64{shape.batch} * shape.q_rows; }
i64 key_rows(const Shape& shape) { return i64{shape.batch} * shape.k_rows; }

FoldedRows folded_rows(const Shape& shape, const Schedule& schedule) {
  return {static_cast<u32>(query_rows(shape)), schedule.back().fold_log2};
}

/// Stored dS comes before a schedule's accumulators.
i64 ds_floats(const Schedule& schedule) {
  return i64{schedule.front().stored_ds.capacity} * Slab::kGroupBytes / 4;
}

/// A fused pass can zero the heads after those of its blocks' first items, and round all but the
/// last. That needs several more rounds of items. A ring step's dq is merged, not just rounded.
DqProgress dq_progress(const Launcher& launcher, const Call& call, const Launch& keys,
                       u32* counters) {
  constexpr int kFewestRounds = 3;
  const Shape& shape = call.shape;
  if (!keys.variant->keeps_up_dq) return {};
  const int blocks = launcher.usable_sms();
  const i64 items = i64{shape.batch} * ceil_div(shape.k_rows, keys.variant->block_rows);
  const i64 first_groups = ceil_div<i64>(blocks, std::max<i64>(items, 1));
  const i64 later_items = items * (shape.heads / keys.heads_per_item - first_groups);
  if (call.ring_step.given() || blocks > DqProgress::kMostBlocks ||
      later_items < i64{kFewestRounds} * blocks) {
    return {nullptr, shape.heads};
  }
  return {counters, static_cast<int>(first_groups) * keys.heads_per_item};
}

/// Enough blocks for each fold of heads to fill a GPU, but none with less than a few rows a thread.
int sink_pieces(const Shape& shape, FoldedRows rows) {
  const i64 by_size = (query_rows(shape) << rows.fold_log2) / (i64{8} * kRowwiseThreads);
  return static_cast<int>(
      std::clamp<i64>(by_size, 1, ceil_div(1024, shape.heads >> rows.fold_log2)));
}

/// In a ring step the view is fp32, which the planner fills as two 16-bit halves per element.
RowFill key_fill(const Call& call, const View& view, int columns) {
  const int halves = call.ring_step.given() ? 2 : 1;
  return {
      {view.data, halves * view.batch_stride, halves * view.row_stride, halves * view.head_stride},
      call.shape.kv_heads,
      halves * columns};
}

}  // namespace

Backward::Backward(const Call& call, const Platform& platform, Workspace& workspace)
    : call_(call),
      platform_(platform),
      schedules_(backward_schedules(call, platform)),
      plan_(
          reserve_plan(call, schedules_.size() == 1 && is_dense(call, schedules_[0]), workspace)) {
  const Shape& shape = call.shape;
  Offer& offer = plan_.offer;
  offer = offer_of(call, schedules_);
  if (schedules_.size() > 1) offer.chosen = workspace.take<int>(1);
  plan_.statistics_rows = folded_rows(shape, schedules_.front());
  plan_.select.bundles = bundles_of(call, schedules_.front());
  i64 floats = 0;
  i64 pieces = 0;
  for (const Schedule& schedule : schedules_) {
    const int number = number_of(schedule, offer);
    offer.statistics_rows[number] = folded_rows(shape, schedule);
    for (const Launch& launch : schedule) {
      if (launch.variant->pass == Pass::sliding) continue;
      WorkList work = launch.work_list(call);
      work.choice = {offer.chosen, number};
      reserve_work(plan_, work, workspace);
    }
    floats = std::max(floats, ds_floats(schedule) + Accumulators(call, schedule.back()).total());
    if (schedule.front().stored_ds.given()) plan_.stored_ds = schedule.front().stored_ds;
    pieces = std::max<i64>(pieces, sink_pieces(shape, folded_rows(shape, schedule)));
  }
  if (!plan_.dense) {
    plan_.visible_queries = workspace.take<Interval>(key_rows(shape));
    plan_.sink_blocks_done = workspace.take<u32>(1);
  }
  plan_.statistics = workspace.take<RowStatistics>(query_rows(shape) * shape.heads);
  if (schedules_.back().back().variant->keeps_up_dq)
    dq_counters_ = workspace.take<u32>(DqProgress::size(shape.heads));
  sink_sums_ = workspace.take<float>(shape.heads * pieces);
  if (call.bias.given && !plan_.stored_ds.given())
    bias_plan_ = reserve_bias_gradient(call, *schedules_.front().front().variant, plan_, workspace);
  accumulators_ = workspace.take<float>(floats);
  if (StoredDs& stored = plan_.stored_ds; stored.given()) {
    stored.data = reinterpret_cast<char*>(accumulators_);
    stored.slabs = workspace.take<Slab>(key_rows(shape));
    stored.rounds = workspace.take<DsRound>(stored.most_rounds);
  }
}

void Backward::launch(const Launcher& launcher, const BackwardBuffers& buffers) {
  const Shape& shape = call_.shape;
  if (call_.ring_step.sweep != Sweep::second)
    plan_.queries.fills[0] = {buffers.dq, shape.heads, shape.dim};
  plan_.keys.fills[0] = key_fill(call_, buffers.dk, shape.dim);
  if (!call_.dv_in_dk) plan_.keys.fills[1] = key_fill(call_, buffers.dv, shape.dim_v);
  launch_plan(launcher, call_, plan_, buffers.dsink != nullptr);
  // With stored dS, each round makes its own part of dbias.
  const bool bias_follows = buffers.dbias.data != nullptr && !plan_.stored_ds.given();
  if (bias_follows) start_bias_gradient(launcher, bias_plan_);
  const WorkList* lists = std::begin(plan_.lists);
  for (const Schedule& schedule : schedules_) {
    launch_schedule(launcher, schedule, lists, buffers);
    lists += schedule.size();
  }
  if (bias_follows) {
    launch_bias_gradient(launcher, call_, platform_, plan_, bias_plan_, buffers);
  }
}

void Backward::launch_schedule(const Launcher& launcher, const Schedule& schedule,
                               const WorkList* lists, const BackwardBuffers& buffers) const {
  const Shape& shape = call_.shape;
  const Choice choice = lists->choice;
  const Sweep sweep = call_.ring_step.sweep;
  const FoldedRows rows = folded_rows(shape, schedule);
  const i64 pairs = query_rows(shape) * shape.heads;
  const Accumulators floats(call_, schedule.back());
  float* sums = accumulators_ + ds_floats(schedule);
  float* dk = sums + floats.dq;
  float* dv = dk + floats.dk;
  DqAccumulator dq_accum = schedule.back().variant->dq_layout;
  dq_accum.data = sums;
  dq_accum.panel_rows = pairs;
  const DqProgress progress = dq_progress(launcher, call_, schedule.back(), dq_counters_);

  // Where the fused pass has upkeep, the kernel for the statistics zeroes dq's first heads.
  const i64 first = progress.first_heads > 0 ? floats.dq : 0;
  launch_rowwise(launcher, "foveal_zero",
                 ZeroParams{{(floats.total() - first) / 4, choice}, sums + first}, kOneWave);
  PassParams params{};
  if (!schedule.front().variant->writes_statistics || sweep == Sweep::second) {
    const StatisticsParams statistics{
        .threads = {0, choice},
        .shape = shape,
        .out = buffers.out,
        .dout = buffers.dout,
        .lse = buffers.lse,
        .dlse = buffers.dlse,
        .visible_keys = plan_.visible_keys,
        .statistics = plan_.statistics,
        .rows = rows,
        .in_ring = call_.ring_step.given(),
        .corrections = sweep == Sweep::second ? call_.ring_step.corrections : View{},
        .accum = dq_accum,
        .progress = progress};
    params.late_heads = late_heads(call_, schedule);
    launch_statistics(launcher, statistics, params.late_heads, schedule.front().stored_ds.given());
  }
  params.lse = buffers.lse;
  params.dlse = buffers.dlse;
  params.sink = static_cast<const float*>(call_.sink);
  params.dq = buffers.dq;
  params.dk = floats.key_parts > 0 ? floats.key_view(shape, dk, shape.dim) : buffers.dk;
  params.dv = floats.key_parts > 0 ? floats.key_view(shape, dv, shape.dim_v) : buffers.dv;
  if (call_.dv_in_dk) params.dv = params.dk;
  params.add_key_gradients = floats.key_parts > 0 || call_.ring_step.given();
  params.own_key_accumulators = floats.key_parts > 1;
  params.statistics = plan_.statistics;
  params.statistics_rows = rows;
  params.dq_accum = dq_accum;
  params.dq_progress = progress;
  if (buffers.dbias.data != nullptr) params.bias_plan = bias_plan_;
  if (schedule.front().stored_ds.given()) {
    launch_rounds(launcher, schedule, lists, params, buffers);
  } else {
    launch_passes(launcher, schedule, lists, params, buffers);
  }
  if (sweep == Sweep::first) return;

  if (floats.dq > 0) {
    constexpr int kRoundingBlocks = 3 * kOneWave;  // Only the GPU knows how many heads are left.
    launch_rowwise(launcher, "foveal_round_dq",
                   RoundQueryParams{{pairs * shape.dim / 8, choice},
                                    shape,
                                    params.dq_accum,
                                    rows,
                                    plan_.visible_keys,
                                    buffers.dq,
                                    static_cast<float>(call_.scale),
                                    plan_.ring_step,
                                    progress},
                   progress.counters != nullptr ? kRoundingBlocks : 0);
  }
  if (floats.key_parts > 0) {
    const Threads threads{(floats.dk + floats.dv) / floats.key_parts / 8, choice};
    Shape columns = shape;
    if (call_.dv_in_dk) columns.dim_v = 0;
    launch_rowwise(launcher, "foveal_round_dk_dv",
                   RoundKeyParams{threads, columns, dk, dv, floats.key_parts, plan_.visible_queries,
                                  buffers.dk, buffers.dv, call_.ring_step.given()});
  }
  if (buffers.dsink != nullptr) launch_sink_gradient(launcher, rows, choice, buffers.dsink);
}

void Backward::launch_passes(const Launcher& launcher, const Schedule& schedule,
                             const WorkList* lists, PassParams& params,
                             const BackwardBuffers& buffers) const {
  const Sweep sweep = call_.ring_step.sweep;
  PlanParams plan = plan_;
  do {
    for (const WorkList* work = lists; const Launch& launch : schedule) {
      params.work = *work++;
      if (sweep == (queries_resident(launch.variant->pass) ? Sweep::second : Sweep::first))
        continue;
      launch_attention(launcher, call_, plan, launch, params, buffers.out, buffers.dout);
    }
  } while (plan.select.bundles.next_round());
}

void Backward::launch_rounds(const Launcher& launcher, const Schedule& schedule,
                             const WorkList* lists, PassParams& params,
                             const BackwardBuffers& buffers) const {
  constexpr int kDq = 0;
  constexpr int kKeys = 1;
  constexpr int kOnlyDv = 2;  // Wide heads have this pass too. It has no dS, and so no rounds.
  const auto launch = [&](int index, int first_column = 0) {
    Launch own = schedule[index];
    own.first_column = first_column;
    params.work = lists[index];
    launch_attention(launcher, call_, plan_, own, params, buffers.out, buffers.dout);
    params.late_heads = 0;
  };
  if (schedule.size() > kOnlyDv) launch(kOnlyDv);
  params.stored_ds = plan_.stored_ds;
  for (DsRound& round : std::span(params.stored_ds.rounds, params.stored_ds.most_rounds)) {
    params.ds_round = &round;
    params.drawn_in_round = std::begin(round.drawn);
    launch(kKeys);
    for (int first = 0; first < call_.shape.dim; first += schedule[kDq].variant->dq_columns) {
      ++params.drawn_in_round;
      launch(kDq, first);
    }
    if (buffers.dbias.data != nullptr)
      launch_stored_bias_gradient(launcher, call_, plan_.stored_ds, &round, buffers.dbias);
  }
}

void Backward::launch_sink_gradient(const Launcher& launcher, FoldedRows rows, Choice choice,
                                    void* dsink) const {
  const int heads = call_.shape.heads;
  const SinkParams params{choice,
                          plan_.statistics,
                          rows,
                          static_cast<const float*>(call_.sink),
                          static_cast<float*>(dsink),
                          sink_sums_,
                          plan_.sink_blocks_done,
                          plan_.faulty,
                          heads,
                          sink_pieces(call_.shape, rows),
                          call_.ring_step.given()};
  launcher.launch(kRowwise, "foveal_sink_gradient",
                  {i64{heads >> rows.fold_log2} * params.pieces, kRowwiseThreads}, &params);
}

}  // namespace foveal::gpu
