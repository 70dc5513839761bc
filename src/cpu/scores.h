// The score options, as one thread applies them to panels. Each does nothing when it is off.
//
// A panel is named by its first lane in the item, and its rows by their keys.
#pragma once

#include <vector>

#include "core/scores.h"
#include "cpu/plan.h"
#include "cpu/rows.h"

namespace foveal::cpu {

/// Softcap, bias and ALiBi.
template <class Real>
class ScoreOptions {
 public:
  ScoreOptions(const Arithmetic<Real>& steps, const ScoreRule& rule, const Bias& bias,
               int most_lanes, int tile_keys)
      : steps_(steps),
        cap_(static_cast<Real>(rule.softcap)),
        capped_(Scratch<Real>::panels(kLanes, cap_ != 0 ? tile_keys : 0)),
        has_bias_(bias.given),
        bias_(bias.view, 0, bias, steps),
        bias_rows_(Scratch<Real>::rows(has_bias_ ? kLanes : 0, tile_keys)),
        bias_panel_(Scratch<Real>::panels(has_bias_ ? kLanes : 0, tile_keys)),
        head_slopes_(rule.has_alibi ? static_cast<const Real*>(rule.alibi) : nullptr),
        slopes_(rule.has_alibi ? most_lanes + kLanes : 0),
        own_keys_(slopes_.size()) {}

  void start(const Block& block, const Place* places, const RowMap& queries) {
    if (head_slopes_ == nullptr) return;
    for (int lane = 0; lane < block.lanes; ++lane) {
      slopes_[lane] = head_slopes_[places[lane].head];
      own_keys_[lane] = queries.global(places[lane].row) + block.diagonal;
    }
  }

  [[nodiscard]] bool on() const { return cap_ != 0 || has_bias_ || head_slopes_ != nullptr; }

  /// To the rows of `scores` from `row` on. `places` are those of all the item's lanes.
  void apply(const Place* places, int first_lane, int lanes, int row, GlobalRows keys,
             Real* scores) {
    const i64 offset = i64{row} * kLanes;
    Real* const capped = cap_ != 0 ? capped_.row(0) + offset : nullptr;
    ScoreTerms<Real> terms{cap_, capped, nullptr, nullptr, nullptr, keys.first, keys.stride};
    if (has_bias_) {
      for (int i = 0; i < lanes; ++i) bias_.load(places[first_lane + i], keys, bias_rows_.row(i));
      steps_.transpose(bias_rows_.from_row(0), lanes, keys.count, bias_panel_.panel());
      terms.bias = bias_panel_.row(0);
    }
    if (head_slopes_ != nullptr) {
      terms.slopes = &slopes_[first_lane];
      terms.own_keys = &own_keys_[first_lane];
    }
    steps_.to_logits(scores + offset, keys.count, terms);
  }

  /// Takes gradients back through what apply() did to the latest panel.
  void chain(Interval keys, Real* gradients) const {
    if (cap_ != 0) steps_.through_cap(gradients, keys.size(), capped_.row(0));
  }

 private:
  const Steps<Real>& steps_;
  Real cap_;
  Scratch<Real> capped_;
  bool has_bias_;
  TensorRows<Real> bias_;
  Scratch<Real> bias_rows_, bias_panel_;
  const Real* head_slopes_;
  std::vector<Real> slopes_;
  std::vector<int> own_keys_;  ///< The global key row at each lane's position.
};

template <class Real>
class DropoutMask {
 public:
  DropoutMask(const Steps<Real>& steps, const Dropout& rule, int most_lanes, int tile_keys)
      : steps_(steps),
        rule_(rule),
        key_stream_(rule.on() ? rule.key_stream() : 0),
        query_words_(rule.on() ? most_lanes + kLanes : 0),
        key_words_(rule.on() ? tile_keys : 0) {}

  void start(const Block& block, const Place* places, const RowMap& queries) {
    if (!rule_.on()) return;
    for (int lane = 0; lane < block.lanes; ++lane) {
      const auto [batch, row, head] = places[lane];
      query_words_[lane] =
          Dropout::word(rule_.query_stream(key_stream_, batch, head), queries.global(row));
    }
  }

  [[nodiscard]] bool on() const { return rule_.on(); }

  /// These keys are the tile's rows from `row` on.
  void load(int row, GlobalRows keys) {
    for (int i = 0; i < keys.count; ++i) {
      key_words_[row + i] = Dropout::word(key_stream_, keys.first + i * keys.stride);
    }
  }

  /// For weights, and for their gradients, of `count` rows of the tile.
  void apply(int first_lane, int row, int count, Real* values) const {
    if (!rule_.on()) return;
    steps_.drop(values, count, rule_, &query_words_[first_lane], &key_words_[row]);
  }

 private:
  const Steps<Real>& steps_;
  Dropout rule_;
  u64 key_stream_;
  std::vector<u32> query_words_, key_words_;
};

}  // namespace foveal::cpu
