#include "gpu/launch/bias_gradient.h"

#include <algorithm>

#include "gpu/launch/attention.h"
#include "gpu/launch/rowwise.h"

namespace foveal::gpu {
namespace {

constexpr int kWarpsPerSm = 256;

/// A bias that all keys share has a gradient that follows from the row statistics.
bool needs_gemms(const Call& call) {
  return call.bias.shape.k_rows > 1 && call.shape.batch > 0 && call.shape.q_rows > 0;
}

bool shared_by_queries(const Call& call) { return call.bias.shape.q_rows < call.shape.q_rows; }

i64 query_blocks(const Shape& shape) {
  return i64{shape.batch} * ceil_div(shape.q_rows, BiasPlan::kBlockRows);
}

bool aligned(const BiasView& view, int keys) {
  const i64 elements = view.batch_stride | view.head_stride | view.query_stride | keys;
  return view.key_stride == 1 && elements % 8 == 0 &&
         reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0;
}

Grid warps(i64 count) { return {ceil_div<i64>(count, kRowwiseThreads / 32), kRowwiseThreads}; }

bool starts_at_row_zero(const Boundaries& side) {
  return !side.cu_seqlens.given && !side.segment_ids.given;
}

/// None unless the dq pass may add in any order, and its tiles start at multiples of 8 keys. The
/// sums take no more memory than an fp32 copy of q, and those of a head must stay in L2.
BiasBand band_of(const Call& call) {
  constexpr i64 kMostRowsOfHead = (16 << 20) / 32;
  const Shape& shape = call.shape;
  const BiasShape& own = call.bias.shape;
  const MaskRule& mask = call.mask;
  if (call.deterministic || shared_by_queries(call) || mask.keep_first > 0 ||
      !starts_at_row_zero(call.keys)) {
    return {};
  }
  BiasBand band{};
  band.groups = ceil_div(shape.k_rows, 8);
  band.height = shape.q_rows;
  const i64 ahead = mask.causal ? 0 : mask.right;
  if (call.is_whole() && mask.left + ahead + 8 < shape.q_rows) {
    band.height = static_cast<int>(mask.left + ahead + 8);
    band.first_place =
        static_cast<int>(mask.diagonal({0, shape.q_rows}, {0, shape.k_rows}) + ahead);
    band.places_per_group = 8;
  }
  const i64 matrix = i64{band.groups} * band.height;
  if (matrix > kMostRowsOfHead / own.batch) return {};
  const i64 rows = matrix * own.batch * own.heads;
  if (8 * rows >
      std::min<i64>(i64{shape.batch} * shape.q_rows * shape.heads * shape.dim, 1LL << 32))
    return {};
  band.head_stride = own.heads > 1 ? static_cast<u32>(matrix) : 0;
  band.batch_stride = own.batch > 1 ? static_cast<u32>(matrix * own.heads) : 0;
  band.rows = static_cast<u32>(rows);
  return band;
}

}  // namespace

BiasPlan reserve_bias_gradient(const Call& call, const Variant& first, PlanParams& plan,
                               Workspace& workspace) {
  const Shape& shape = call.shape;
  BiasPlan bias_plan{};
  bias_plan.faulty = plan.faulty;
  if (!needs_gemms(call)) return bias_plan;
  if (first.sums_bias) bias_plan.band = band_of(call);
  if (bias_plan.band.given()) {
    bias_plan.band.sums = workspace.take<float>(8 * i64{bias_plan.band.rows});
    return bias_plan;
  }
  bias_plan.owners = call.bias.shape;
  bias_plan.spans = workspace.take<Span>(query_blocks(shape));
  bias_plan.drawn = workspace.take<u32>(1);
  if (shared_by_queries(call)) {
    bias_plan.owners = {shape.batch, shape.heads, 1, shape.k_rows};
    bias_plan.key_sums = workspace.take<float>(BiasPlan::key_sums_row(shape, shape.batch, 0, 0));
  }
  if (call.scores.has_alibi) plan.diagonals = workspace.take<int>(i64{shape.batch} * shape.q_rows);
  return bias_plan;
}

void start_bias_gradient(const Launcher& launcher, const BiasPlan& bias_plan) {
  const BiasBand& band = bias_plan.band;
  launch_rowwise(launcher, "foveal_zero", ZeroParams{{2 * i64{band.rows}, {}}, band.sums},
                 kOneWave);
}

void launch_stored_bias_gradient(const Launcher& launcher, const Call& call, const StoredDs& stored,
                                 const DsRound* round, const BiasView& dbias) {
  const Shape& shape = call.shape;
  const StoredBiasParams params{
      shape, stored, round, call.bias.shape.batch, dbias, aligned(dbias, shape.k_rows)};
  const i64 matrices = i64{stored.most_heads(shape.heads, stored.most_rounds)} * params.batch;
  Grid grid = warps(matrices * params.warps_per_matrix());
  grid.wants_l1 = true;
  launcher.launch(kBiasRows, "foveal_sum_stored_ds", grid, &params);
}

void launch_bias_gradient(const Launcher& launcher, const Call& call, const Platform& platform,
                          const PlanParams& plan, BiasPlan bias_plan,
                          const BackwardBuffers& buffers) {
  BiasShape own = call.bias.shape;
  if (own.k_rows > 1) own.k_rows = call.shape.k_rows;
  const i64 elements = i64{own.batch} * own.heads * own.q_rows * own.k_rows;
  if (elements == 0) return;
  bias_plan.aligned = aligned(buffers.dbias, own.k_rows);
  if (needs_gemms(call) && !bias_plan.band.given()) {
    const SpanParams spans{call.shape, plan.visible_keys, bias_plan};
    launcher.launch(kBiasRows, "foveal_bias_spans", warps(query_blocks(call.shape)), &spans);
    PassParams params{};
    params.statistics = plan.statistics;
    params.statistics_rows = plan.statistics_rows;
    params.bias_plan = bias_plan;
    params.dbias = buffers.dbias;
    params.diagonals = plan.diagonals;
    launch_attention(launcher, call, plan, query_launch(Pass::dbias, call, platform), params, {},
                     buffers.dout);
    if (!shared_by_queries(call)) return;
  }
  const BiasSumParams sums{call.shape,
                           bias_plan,
                           plan.statistics,
                           plan.statistics_rows,
                           buffers.dlse,
                           static_cast<const float*>(call.sink),
                           own,
                           buffers.dbias,
                           call.bias.float32,
                           plan.ring_step,
                           call.ring_step.keys};
  if (bias_plan.band.given()) {
    const i64 count = i64{own.batch} * own.heads * ceil_div(own.q_rows, 4);
    return launcher.launch(kBiasRows, "foveal_round_bias", warps(count), &sums);
  }
  // A warp for each element could be more threads than AMD's GPUs take in one launch.
  const i64 most = i64{launcher.gpu().sms} * kWarpsPerSm;
  launcher.launch(kBiasRows, "foveal_bias_sums", warps(std::min(elements, most)), &sums);
}

}  // namespace foveal::gpu
