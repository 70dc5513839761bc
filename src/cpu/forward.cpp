#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "core/score_function.h"
#include "cpu/passes.h"
#include "cpu/ring_step.h"
#include "cpu/threads.h"
#include "cpu/tiles.h"

namespace foveal::cpu {
namespace {

template <class Real>
constexpr Real kNothing = -std::numeric_limits<Real>::infinity();

template <class Real>
struct ScalarMath {
  static Real fma(Real a, Real b, Real c) { return a * b + c; }
  static Real abs(Real x) { return std::abs(x); }
  static Real max(Real a, Real b) { return std::max(a, b); }
  static Real exp(Real x) { return std::exp(x); }
  static Real log_plus(Real x, Real y) { return std::log(x) + y; }
  static Real reciprocal(Real x) { return 1 / x; }
  static Real infinity() { return -kNothing<Real>; }
};

/// A maximum that keeps NaN.
template <class Real>
void raise_to(Real& top, Real value) {
  if (value > top || std::isnan(value)) top = value;
}

template <class Real>
struct Outputs {
  TensorRows<Real> out;
  View lse;
  std::vector<Real> block_max;  ///< [block, head].

  void write_blind(Place place) const {
    out.clear(place);
    element<Real>(lse, place) = kNothing<Real>;
  }
};

template <class Real>
class ForwardWorker {
 public:
  ForwardWorker(const Inputs<Real>& inputs, Outputs<Real>& outputs)
      : in_(inputs),
        outputs_(outputs),
        walk_(inputs, inputs.scores.raw_max_logit),
        rows_(Scratch<Real>::rows(kLanes, std::max(in_.shape.dim, in_.shape.dim_v))),
        out_(Scratch<Real>::panels(in_.plan.most_lanes, in_.shape.dim_v)),
        max_(in_.plan.most_lanes + kLanes),
        raw_max_(in_.plan.most_lanes + kLanes),
        sum_(in_.plan.most_lanes + kLanes),
        merged_(in_.ring_step.given() ? in_.shape.dim_v : 0) {}

  void operator()(i64 item) {
    walk_.start(item);
    out_.clear_panels(walk_.block().lanes);
    walk_.for_each_panel([&](Panel panel) { load(panel); });
    walk_.run([&](const Patch& patch, Matrix<Real> scores) { attend(patch, scores); },
              [](Interval /*tile*/) {});
    walk_.for_each_panel([&](Panel panel) { store(panel); });
  }

 private:
  void load(Panel panel) {
    for (int i = 0; i < panel.lanes; ++i) {
      in_.q.load(walk_.query_place(panel.first + i), rows_.row(i), in_.scale);
    }
    walk_.set_queries(panel, rows_.from_row(0));
    std::fill_n(&max_[panel.first], kLanes, kNothing<Real>);
    std::fill_n(&raw_max_[panel.first], kLanes, kNothing<Real>);
    std::fill_n(&sum_[panel.first], kLanes, 0);
  }

  void attend(const Patch& patch, Matrix<Real> scores) {
    const int first = patch.panel.first;
    if (in_.scores.raw_max_logit) {
      in_.steps.raise_to_visible(walk_.dots(), scores.data, patch.keys.size(), &raw_max_[first]);
    }
    in_.steps.softmax(scores.data, patch.keys.size(), &max_[first], &sum_[first], decay_.data());
    walk_.drop(patch, scores);
    walk_.sum_keys(patch, walk_.values(), in_.shape.dim_v, scores, out_.panel(first),
                   decay_.data());
  }

  void store(Panel panel) {
    in_.steps.transpose(out_.panel(panel.first), in_.shape.dim_v, panel.lanes, rows_.from_row(0));
    for (int i = 0; i < panel.lanes; ++i) store_lane(panel.first + i, rows_.row(i));
  }

  void store_lane(int lane, const Real* row) {
    const Place place = walk_.query_place(lane);
    const Real max = max_[lane];
    const Real sum = sum_[lane];
    if (sum == 0) return in_.ring_step.given() ? void() : outputs_.write_blind(place);

    // The running maximum passes over NaN scores, but the sum does not.
    const bool poisoned = std::isnan(sum) && max != -kNothing<Real>;
    const Real top = in_.scores.raw_max_logit ? raw_max_[lane] : max;
    raise_to(outputs_.block_max[walk_.block_index() * in_.shape.heads + place.head],
             poisoned ? sum : top);

    Real& lse = element<Real>(outputs_.lse, place);
    const bool merges = in_.ring_step.given() && lse != kNothing<Real>;
    const Real sink = in_.sink != nullptr ? in_.sink[place.head] : kNothing<Real>;
    const Totals<Real> totals = merge_sink<ScalarMath<Real>>(sum, max, merges ? lse : sink);
    if (merges) {
      merge(place, row, totals.factor, totals.sink_share);
    } else {
      outputs_.out.store(place, row, totals.factor);
    }
    lse = totals.lse;
  }

  void merge(Place place, const Real* row, Real share, Real earlier_share) {
    outputs_.out.load(place, merged_.data(), earlier_share);
    for (int i = 0; i < in_.shape.dim_v; ++i) merged_[i] += row[i] * share;
    outputs_.out.store(place, merged_.data());
  }

  const Inputs<Real>& in_;
  Outputs<Real>& outputs_;
  TileWalk<Real> walk_;
  Scratch<Real> rows_;  ///< One panel's rows on their way in or out.
  Scratch<Real> out_;   ///< Not yet divided by sum_.
  std::vector<Real> max_, raw_max_, sum_;
  std::vector<Real> merged_;  ///< One row of a ring step's out.
  std::array<Real, kLanes> decay_{};
};

template <class Real>
void run_forward(const Arithmetic<Real>& steps, const Call& call, const ForwardBuffers& buffers,
                 int threads) {
  const Inputs<Real> in(call, steps);
  check_lists(call, in.plan, threads);
  const Shape& shape = call.shape;
  Outputs<Real> outputs{
      {buffers.out, shape.dim_v, call.ring_step.given() ? steps.native : steps.codec},
      buffers.lse,
      std::vector<Real>(in.plan.blocks.size() * shape.heads, kNothing<Real>)};

  in.for_each_blind_query(threads, [&](Place place) { outputs.write_blind(place); });
  for_each_item(threads, in.items(), [&] { return ForwardWorker<Real>(in, outputs); });

  if (auto* max_logit = static_cast<Real*>(buffers.max_logit)) {
    if (!call.ring_step.given()) std::fill_n(max_logit, shape.heads, kNothing<Real>);
    for (std::size_t i = 0; i < outputs.block_max.size(); ++i) {
      raise_to(max_logit[i % shape.heads], outputs.block_max[i]);
    }
  }
}

}  // namespace

void forward(const InstructionSet& isa, const Call& call, const ForwardBuffers& buffers,
             const Resources& resources) {
  with_arithmetic(isa, call.dtype, [&](const auto& steps) {
    const int threads = resources.threads;
    with_result(steps, call, buffers.out, call.shape.dim_v, threads, [&](const View& out) {
      run_forward(steps, call, {out, buffers.lse, buffers.max_logit}, threads);
    });
  });
}

}  // namespace foveal::cpu
