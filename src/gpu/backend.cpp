// The launches that make up a forward and a backward call.
#include "gpu/backend.h"

#include <algorithm>

#include "gpu/bias_gradient.h"
#include "gpu/launch.h"
#include "gpu/planner.h"
#include "gpu/quantizer.h"
#include "gpu/variants.h"

namespace foveal::gpu {
namespace {

class Forward {
 public:
  static Formats formats(const Call& call, const Target& target) {
    if (!target.hopper || !call.fp8.on) return kRoundedFormats;
    const bool values = has_fp8_values(call, query_step(Pass::forward, call, target));
    return {Format::codes, Format::codes, values ? Format::transposed : Format::rounded};
  }

  Forward(const Call& call, const Target& target, Workspace& workspace)
      : call_(call),
        step_(query_step(Pass::forward, call, target)),
        plan_(reserve_plan(call, workspace)) {
    reserve_work(plan_, step_, workspace);
    if (has_fp8_values(call, step_)) plan_.key_group = kKeyGroup;
  }

  void launch(const Stream& stream, const ForwardBuffers& buffers) {
    plan_.queries.blanks[0] = {buffers.out, call_.shape.heads, call_.shape.dim_v};
    plan_.lse = buffers.lse;
    plan_.max_logit = static_cast<float*>(buffers.max_logit);
    launch_plan(stream, plan_, usable_multiprocessors(stream, call_));

    PassParams params{};
    params.work = plan_.lists[0];
    params.result = buffers.out;
    params.lse = buffers.lse;
    params.sink = static_cast<const float*>(call_.sink);
    params.max_logit = plan_.max_logit;
    launch_step(stream, call_, plan_, step_, params);
  }

 private:
  static bool has_fp8_values(const Call& call, const Step& step) {
    const auto* tiling = std::get_if<hopper::Tiling>(&step.tiling);
    return tiling != nullptr && options_of(call).fp8_values(*tiling);
  }

  const Call& call_;
  Step step_;
  PlanParams plan_;
};

class Backward {
 public:
  static Formats formats(const Call&, const Target&) { return kRoundedFormats; }

  Backward(const Call& call, const Target& target, Workspace& workspace)
      : call_(call),
        shape_(call.shape),
        q_rows_(i64{shape_.batch} * shape_.q_rows),
        k_rows_(i64{shape_.batch} * shape_.k_rows),
        schedule_(backward_schedule(call, target)),
        plan_(reserve_plan(call, workspace)) {
    const Step& keys = schedule_.back();
    for (const Step& step : schedule_) reserve_work(plan_, step, workspace);
    plan_.visible_queries = workspace.take<Interval>(k_rows_);
    plan_.statistics = workspace.take<RowStatistics>(q_rows_ * shape_.heads);
    plan_.statistics_rows = {static_cast<u32>(q_rows_), keys.heads.fold_log2};
    plan_.sink_blocks_done = workspace.take<u32>(1);
    sink_sums_ = workspace.take<float>(i64{shape_.heads} * sink_pieces());
    if (call.bias.given) bias_plan_ = reserve_bias_gradient(call, plan_, workspace);

    // A stage's dk and dv are sums already.
    rounds_key_gradients_ = keys.heads.per_item < shape_.group() && !call.stage.given();
    if (!target.hopper) square_columns_ = keys.dim();
    dq_floats_ =
        is_fused(keys.pass()) ? ceil_div<i64>(q_rows_ * shape_.heads, 8) * 8 * keys.dim() : 0;
    dk_floats_ = rounds_key_gradients_ ? k_rows_ * shape_.kv_heads * shape_.dim : 0;
    dv_floats_ = rounds_key_gradients_ ? k_rows_ * shape_.kv_heads * shape_.dim_v : 0;
    sums_ = workspace.take<float>(dq_floats_ + dk_floats_ + dv_floats_);
  }

  void launch(const Stream& stream, const BackwardBuffers& buffers) {
    const RowwiseKernels& rowwise = rowwise_kernels(stream, call_.dtype);
    plan_.queries.blanks[0] = {buffers.dq, shape_.heads, shape_.dim};
    plan_.keys.blanks[0] = key_blank(buffers.dk, shape_.dim);
    plan_.keys.blanks[1] = key_blank(buffers.dv, shape_.dim_v);
    launch_plan(stream, plan_, usable_multiprocessors(stream, call_));
    stream.zero(sums_, static_cast<std::size_t>(dq_floats_ + dk_floats_ + dv_floats_) * 4);

    if (!schedule_.front().writes_statistics()) {
      const StatisticsParams params{shape_,           buffers.out,           buffers.dout,
                                    buffers.lse,      buffers.dlse,          plan_.visible_keys,
                                    plan_.statistics, plan_.statistics_rows, call_.stage.given()};
      stream.launch(rowwise.statistics, threads(q_rows_ * shape_.heads * 4), &params);
    }
    launch_steps(stream, buffers);
    if (dq_floats_ > 0) {
      const RoundQueryParams params{shape_,
                                    dq_sums(),
                                    plan_.statistics_rows,
                                    plan_.visible_keys,
                                    buffers.dq,
                                    static_cast<float>(call_.scale),
                                    plan_.stage};
      stream.launch(rowwise.round_dq, threads(q_rows_ * shape_.heads * shape_.dim / 8), &params);
    }
    if (rounds_key_gradients_) {
      const RoundKeyParams params{shape_,     dk_sums(), dv_sums(), plan_.visible_queries,
                                  buffers.dk, buffers.dv};
      stream.launch(rowwise.round_dk_dv, threads((dk_floats_ + dv_floats_) / 8), &params);
    }
    if (buffers.dsink != nullptr) launch_sink_gradient(stream, rowwise, buffers);
  }

 private:
  static Grid threads(i64 count) {
    return {ceil_div<i64>(count, kRowwiseThreads), kRowwiseThreads};
  }

  void launch_steps(const Stream& stream, const BackwardBuffers& buffers) const {
    PassParams params{};
    params.lse = buffers.lse;
    params.dlse = buffers.dlse;
    params.dq = buffers.dq;
    params.dk = rounds_key_gradients_ ? key_view(dk_sums(), shape_.dim) : buffers.dk;
    params.dv = rounds_key_gradients_ ? key_view(dv_sums(), shape_.dim_v) : buffers.dv;
    params.add_key_gradients = rounds_key_gradients_ || call_.stage.given();
    params.statistics = plan_.statistics;
    params.statistics_rows = plan_.statistics_rows;
    params.dq_sums = dq_sums();
    for (std::size_t i = 0; i < schedule_.size(); ++i) {
      params.work = plan_.lists[i];
      launch_step(stream, call_, plan_, schedule_[i], params, buffers.out, buffers.dout);
    }
    if (buffers.dbias.data != nullptr) {
      launch_bias_gradient(stream, call_, plan_, bias_plan_, buffers, params);
    }
  }

  void launch_sink_gradient(const Stream& stream, const RowwiseKernels& rowwise,
                            const BackwardBuffers& buffers) const {
    const SinkParams params{plan_.statistics,
                            plan_.statistics_rows,
                            static_cast<const float*>(call_.sink),
                            static_cast<float*>(buffers.dsink),
                            sink_sums_,
                            plan_.sink_blocks_done,
                            plan_.faulty,
                            shape_.heads,
                            sink_pieces(),
                            call_.stage.given()};
    stream.launch(rowwise.sink_gradient, {i64{head_folds()} * params.pieces, kRowwiseThreads},
                  &params);
  }

  [[nodiscard]] int head_folds() const { return shape_.heads >> plan_.statistics_rows.fold_log2; }

  /// Enough blocks to fill a card, but none with less than a few rows for each thread.
  [[nodiscard]] int sink_pieces() const {
    const i64 by_size = (q_rows_ << plan_.statistics_rows.fold_log2) / (i64{8} * kRowwiseThreads);
    return static_cast<int>(std::clamp<i64>(by_size, 1, ceil_div(1024, head_folds())));
  }

  [[nodiscard]] QuerySums dq_sums() const {
    return {sums_, q_rows_ * shape_.heads, square_columns_};
  }
  [[nodiscard]] float* dk_sums() const { return sums_ + dq_floats_; }
  [[nodiscard]] float* dv_sums() const { return dk_sums() + dk_floats_; }

  /// A stage's has two 16-bit halves for each element.
  [[nodiscard]] Blank key_blank(const View& view, int columns) const {
    const int halves = call_.stage.given() ? 2 : 1;
    return {{view.data, halves * view.batch_stride, halves * view.row_stride,
             halves * view.head_stride},
            shape_.kv_heads,
            halves * columns};
  }

  [[nodiscard]] View key_view(float* sums, i64 columns) const {
    const i64 row = shape_.kv_heads * columns;
    return {sums, shape_.k_rows * row, row, columns};
  }

  const Call& call_;
  const Shape& shape_;
  i64 q_rows_;
  i64 k_rows_;
  std::vector<Step> schedule_;
  PlanParams plan_;
  BiasPlan bias_plan_{};
  float* sink_sums_ = nullptr;
  bool rounds_key_gradients_ = false;
  float* sums_ = nullptr;   // The fp32 sums of dq, dk and dv, where the schedule has them.
  int square_columns_ = 0;  // See QuerySums.
  i64 dq_floats_ = 0;
  i64 dk_floats_ = 0;
  i64 dv_floats_ = 0;
};

template <class Direction>
std::size_t bytes_on(const Call& call, const Target& target) {
  Workspace workspace;
  const Quantizer quantizer(call, Direction::formats(call, target), workspace);
  const Direction direction(quantizer.call(), target, workspace);
  return workspace.bytes();
}

/// A program can be traced where its card is absent. It then gets enough for any.
template <class Direction>
std::size_t workspace_bytes(const Call& call) {
  if (const auto target = target_if_known(call.device, call.backend)) {
    return bytes_on<Direction>(call, *target);
  }
  std::size_t most = 0;
  for (const Target& target : kKindsOfTarget) {
    most = std::max(most, bytes_on<Direction>(call, target));
  }
  return most;
}

template <class Direction, class Buffers>
void run(const Call& call, const Buffers& buffers, const Resources& resources) {
  Stream stream(call.device, call.backend, resources.stream);
  if (call.stage.given()) stream.forbid_early_starts();
  Workspace workspace(resources.workspace);
  const Quantizer quantizer(call, Direction::formats(call, stream.target()), workspace);
  Direction direction(quantizer.call(), stream.target(), workspace);
  quantizer.launch(stream);
  direction.launch(stream, buffers);
}

}  // namespace

const Kernels& kernels() {
  static constexpr Kernels kKernels{workspace_bytes<Forward>, workspace_bytes<Backward>,
                                    run<Forward, ForwardBuffers>, run<Backward, BackwardBuffers>};
  return kKernels;
}

}  // namespace foveal::gpu
