// An item owns its queries' dq, and adds its share of dk and dv to accumulators shared by the items
// of one document and KV head. They add in the plan's order, so results are bitwise repeatable.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/add_order.h"
#include "cpu/bias_gradient.h"
#include "cpu/passes.h"
#include "cpu/ring_step.h"
#include "cpu/threads.h"
#include "cpu/tiles.h"

namespace foveal::cpu {
namespace {

/// Whether dk and dv are too narrow to be summed in place.
bool accumulates_in_workspace(const Call& call) {
  return !call.ring_step.given() && (call.dtype == DType::float16 || call.dtype == DType::bfloat16);
}

/// Where the sums of dv start in a row of the workspace, and where it ends.
int dv_column(const Call& call) { return call.dv_in_dk ? 0 : call.shape.dim; }
int sums_columns(const Call& call) {
  return std::max(call.shape.dim, dv_column(call) + call.shape.dim_v);
}

template <class Real>
struct Shared {
  Shared(const Inputs<Real>& in, const BackwardBuffers& buffers)
      : out(buffers.out, in.shape.dim_v, in.steps.codec),
        dout(buffers.dout, in.shape.dim_v, in.steps.codec),
        dq(buffers.dq, in.shape.dim, in.steps.codec),
        lse(buffers.lse),
        dlse(buffers.dlse),
        dq_accum(buffers.dq),
        dk_accum(buffers.dk),
        dv_accum(buffers.dv),
        order(in.items()),
        dbias(in, buffers.dbias),
        block_dsink(buffers.dsink != nullptr ? in.plan.blocks.size() * in.shape.heads : 0) {}

  TensorRows<Real> out, dout, dq;
  View lse, dlse;
  View dq_accum;            ///< Of Real; only in a ring step.
  View dk_accum, dv_accum;  ///< Of Real.
  AddOrder order;           ///< Of the additions to those two.
  BiasSums<Real> dbias;
  std::vector<double> block_dsink;  ///< [block, head], or empty.
};

template <class Real>
class BackwardWorker {
 public:
  BackwardWorker(const Inputs<Real>& inputs, Shared<Real>& shared)
      : in_(inputs),
        shared_(shared),
        walk_(inputs),
        dbias_(inputs, walk_, shared.dbias),
        q_rows_(Scratch<Real>::rows(in_.plan.most_lanes, in_.shape.dim)),
        dout_rows_(Scratch<Real>::rows(in_.plan.most_lanes, in_.shape.dim_v)),
        out_rows_(Scratch<Real>::rows(kLanes, in_.shape.dim_v)),
        out_(Scratch<Real>::panels(kLanes, in_.shape.dim_v)),
        dout_(Scratch<Real>::panels(in_.plan.most_lanes, in_.shape.dim_v)),
        dq_(Scratch<Real>::panels(in_.plan.most_lanes, in_.shape.dim)),
        dscores_(Scratch<Real>::panels(kLanes, in_.tile_keys())),
        dk_(Scratch<Real>::rows(in_.tile_keys(), in_.shape.dim)),
        dv_(Scratch<Real>::rows(in_.tile_keys(), in_.shape.dim_v)),
        lse_(in_.plan.most_lanes + kLanes),
        delta_(in_.plan.most_lanes + kLanes) {}

  void operator()(i64 item) {
    walk_.start(item);
    dq_.clear_panels(walk_.block().lanes);
    walk_.for_each_panel([&](Panel panel) { load(panel); });
    if (in_.precise) correct_deltas();
    if (in_.ring_step.sweep == Sweep::first) return;
    if (!shared_.block_dsink.empty()) add_to_dsink();
    walk_.run([&](const Patch& patch, Matrix<Real> scores) { differentiate(patch, scores); },
              [&](Interval tile) {
                in_order(item, walk_.end_row(tile), [&] { add_shares(tile); });
                dbias_.end_tile(item, tile);
              });
    // The items that follow hold earlier queries, and so wait for no key past this one.
    in_order(item, walk_.visible(walk_.block().lanes - 1).band.end, [] {});
    walk_.for_each_panel([&](Panel panel) { store(panel); });
    dbias_.end_item(item);
  }

 private:
  /// The lse of a query that saw no key, chosen to make its probabilities zero.
  static constexpr Real kBlind = std::numeric_limits<Real>::infinity();

  void load(Panel panel) {
    for (int lane = panel.first; lane < panel.end(); ++lane) {
      const Place place = walk_.query_place(lane);
      lse_[lane] = element<Real>(shared_.lse, place);
      if (lse_[lane] == -kBlind) {
        lse_[lane] = kBlind;
        q_rows_.clear_rows(lane, 1);
        dout_rows_.clear_rows(lane, 1);
      } else {
        in_.q.load(place, q_rows_.row(lane), in_.scale);
        shared_.dout.load(place, dout_rows_.row(lane));
        shared_.out.load(place, out_rows_.row(lane - panel.first));
      }
    }
    const int dim_v = in_.shape.dim_v;
    const Matrix<Real> dout = dout_.panel(panel.first);
    walk_.set_queries(panel, q_rows_.from_row(panel.first));
    in_.steps.transpose(dout_rows_.from_row(panel.first), panel.lanes, dim_v, dout);
    in_.steps.transpose(out_rows_.from_row(0), panel.lanes, dim_v, out_.panel());
    // Rounded like dot(dout, v), so that the two cancel exactly where one key has all the weight.
    in_.steps.dot_lanes(out_.panel().data, dout.data, dim_v, &delta_[panel.first]);
    for (int lane = panel.first; lane < panel.end(); ++lane) finish_delta(lane);
  }

  void finish_delta(int lane) {
    if (lse_[lane] == kBlind) {
      delta_[lane] = 0;
      return;
    }
    delta_[lane] -= dlse(lane);
  }

  [[nodiscard]] Real dlse(int lane) const {
    return shared_.dlse.data != nullptr ? element<Real>(shared_.dlse, walk_.query_place(lane)) : 0;
  }

  /// Minus the gradient of the lane's sink.
  [[nodiscard]] Real sink_term(int lane) const {
    if (in_.sink == nullptr) return 0;
    return std::exp(in_.sink[walk_.query_place(lane).head] - lse_[lane]) * delta_[lane];
  }

  void add_to_dsink() {
    double* of_head = &shared_.block_dsink[walk_.block_index() * in_.shape.heads];
    for (int lane = 0; lane < walk_.block().lanes; ++lane) {
      if (lse_[lane] != kBlind) of_head[walk_.query_place(lane).head] -= sink_term(lane);
    }
  }

  /// delta comes from the rounded out. Its error is what a row's dS add up to beyond their due.
  void correct_deltas() {
    std::vector<double> sums(delta_.size());
    const auto add_up = [&](const Patch& patch, Matrix<Real> scores) {
      const Real* row = score_gradients(patch, scores).data;
      for (int key = 0; key < patch.keys.size(); ++key, row += kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) sums[patch.panel.first + lane] += row[lane];
      }
    };
    if (in_.ring_step.sweep != Sweep::second) walk_.run(add_up, [](Interval /*tile*/) {});
    for (int lane = 0; lane < walk_.block().lanes; ++lane) {
      if (lse_[lane] == kBlind) continue;
      auto sum = static_cast<Real>(sums[lane]);
      if (in_.ring_step.given())
        sum = element<Real>(in_.ring_step.corrections, walk_.query_place(lane)) += sum;
      delta_[lane] += sum - dlse(lane) - sink_term(lane);
    }
  }

  /// Also turns `scores` into weights.
  Matrix<Real> score_gradients(const Patch& patch, Matrix<Real> scores) {
    const int first = patch.panel.first;
    const Matrix<Real> dscores = dscores_.panel();
    walk_.dot_keys(patch, walk_.values(), in_.shape.dim_v, dout_.panel(first), dscores);
    walk_.drop(patch, dscores);
    in_.steps.softmax_gradient(scores.data, dscores.data, patch.keys.size(), &lse_[first],
                               &delta_[first]);
    return dscores;
  }

  void differentiate(const Patch& patch, Matrix<Real> scores) {
    const int first = patch.panel.first;
    const Matrix<Real> dscores = score_gradients(patch, scores);
    dbias_.keep(patch, dscores);
    walk_.chain(patch, dscores);
    walk_.drop(patch, scores);
    sum_queries(patch, scores, dout_rows_, in_.shape.dim_v, dv_);
    sum_queries(patch, dscores, q_rows_, in_.shape.dim, dk_);
    walk_.sum_keys(patch, walk_.keys(), in_.shape.dim, dscores, dq_.panel(first));
  }

  /// Adds to each key's row of `sums` the panel's `rows`, weighted by weights[key, lane].
  void sum_queries(const Patch& patch, Matrix<Real> weights, const Scratch<Real>& rows, int columns,
                   const Scratch<Real>& sums) const {
    in_.steps.multiply({.a = weights.data,
                        .a_row_stride = weights.pitch,
                        .a_depth_stride = 1,
                        .b = rows.from_row(patch.panel.first),
                        .c = sums.from_row(patch.tile_row),
                        .rows = patch.keys.size(),
                        .columns = columns,
                        .depth = patch.panel.lanes,
                        .accumulate = true});
  }

  /// Runs `step` once the earlier items of this document and head are done with the keys below
  /// `end`.
  template <class Step>
  void in_order(i64 item, int end, const Step& step) {
    shared_.order.run(item, walk_.block().follows ? item - in_.shape.kv_heads : -1, end, step);
  }

  void add_shares(Interval tile) {
    for (int i = 0; i < tile.size(); ++i) {
      const Place place = walk_.key_place(tile.begin + i);
      in_.steps.add_row(dk_.row(i), in_.shape.dim, &element<Real>(shared_.dk_accum, place),
                        shared_.dk_accum.column_stride);
      in_.steps.add_row(dv_.row(i), in_.shape.dim_v, &element<Real>(shared_.dv_accum, place),
                        shared_.dv_accum.column_stride);
    }
    dk_.clear_rows(0, tile.size());
    dv_.clear_rows(0, tile.size());
  }

  void add_to_dq(Place place, Real* row) {
    for (int i = 0; i < in_.shape.dim; ++i) row[i] *= in_.scale;
    in_.steps.add_row(row, in_.shape.dim, &element<Real>(shared_.dq_accum, place),
                      shared_.dq_accum.column_stride);
  }

  void store(Panel panel) {
    // The queries are no longer needed, so their rows carry dq out.
    in_.steps.transpose(dq_.panel(panel.first), in_.shape.dim, panel.lanes,
                        q_rows_.from_row(panel.first));
    for (int lane = panel.first; lane < panel.end(); ++lane) {
      if (in_.ring_step.given()) {
        if (lse_[lane] != kBlind) add_to_dq(walk_.query_place(lane), q_rows_.row(lane));
      } else if (lse_[lane] == kBlind) {
        shared_.dq.clear(walk_.query_place(lane));
      } else {
        shared_.dq.store(walk_.query_place(lane), q_rows_.row(lane), in_.scale);
      }
    }
  }

  const Inputs<Real>& in_;
  Shared<Real>& shared_;
  TileWalk<Real> walk_;
  BiasShare<Real> dbias_;
  Scratch<Real> q_rows_, dout_rows_, out_rows_;
  Scratch<Real> out_, dout_, dq_, dscores_;  ///< Panels.
  Scratch<Real> dk_, dv_;                    ///< This item's share of one tile; zero between tiles.
  std::vector<Real> lse_;
  std::vector<Real> delta_;  ///< dot(dout, out) - dlse.
};

template <class Visitor>
void for_each_key(int threads, const Shape& shape, const Visitor& visit) {
  for_each_row(threads, shape.batch, shape.k_rows, [&](int batch, int row) {
    for (int head = 0; head < shape.kv_heads; ++head) visit(Place{batch, row, head});
  });
}

template <class Real>
void run_backward(const Arithmetic<Real>& steps, const Call& call, const BackwardBuffers& buffers,
                  const Resources& resources) {
  const Inputs<Real> in(call, steps);
  const Shape& shape = call.shape;
  const int threads = resources.threads;
  check_lists(call, in.plan, threads);
  Shared<Real> shared(in, buffers);
  if (accumulates_in_workspace(call)) {
    // [batch, head, row, dk then dv], so that a tile is contiguous.
    const i64 row = sums_columns(call);
    const i64 head = row * shape.k_rows;
    shared.dk_accum = shared.dv_accum = {resources.workspace, head * shape.kv_heads, row, head};
    if (resources.workspace != nullptr) {
      shared.dv_accum.data = static_cast<Real*>(resources.workspace) + dv_column(call);
    }
  }

  const TensorRows<Real> dk_accum(shared.dk_accum, shape.dim, steps.native);
  const TensorRows<Real> dv_accum(shared.dv_accum, shape.dim_v, steps.native);
  if (!call.ring_step.given()) {
    for_each_key(threads, shape, [&](Place place) {
      dk_accum.clear(place);
      dv_accum.clear(place);
    });
  }
  in.for_each_blind_query(threads, [&](Place place) { shared.dq.clear(place); });

  for_each_item(threads, in.items(), [&] { return BackwardWorker<Real>(in, shared); });

  if (accumulates_in_workspace(call)) {
    const TensorRows<Real> dk(buffers.dk, shape.dim, steps.codec);
    const TensorRows<Real> dv(buffers.dv, shape.dim_v, steps.codec);
    for_each_key(threads, shape, [&](Place place) {
      dk.store(place, &element<Real>(shared.dk_accum, place));
      if (!call.dv_in_dk) dv.store(place, &element<Real>(shared.dv_accum, place));
    });
  }
  shared.dbias.store(threads);
  if (auto* dsink = static_cast<Real*>(buffers.dsink)) {
    std::vector<double> totals(shape.heads);
    if (call.ring_step.given()) std::copy_n(dsink, shape.heads, totals.begin());
    for (std::size_t i = 0; i < shared.block_dsink.size(); ++i) {
      totals[i % shape.heads] += shared.block_dsink[i];
    }
    std::copy(totals.begin(), totals.end(), dsink);
  }
}

}  // namespace

std::size_t backward_workspace_bytes(const Call& call) {
  if (!accumulates_in_workspace(call)) return 0;
  const Shape& shape = call.shape;
  return sizeof(float) * shape.batch * shape.k_rows * shape.kv_heads * sums_columns(call);
}

void backward(const InstructionSet& isa, const Call& call, const BackwardBuffers& buffers,
              const Resources& resources) {
  with_arithmetic(isa, call.dtype, [&](const auto& steps) {
    with_result(steps, call, buffers.dq, call.shape.dim, resources.threads, [&](const View& dq) {
      BackwardBuffers targets = buffers;
      targets.dq = dq;
      run_backward(steps, call, targets, resources);
    });
  });
}

}  // namespace foveal::cpu
