// The score options, as one thread applies them to panels. Each does nothing when it is off.
//
// A panel is named by its first lane in the item, and its rows by their keys.
#pragma once

#include <vector>

#include "core/scores.h"
#include "cpu/plan.h"
#include "cpu/rows.h"

namespace foveal::cpu {

template <class Real>
class Softcap {
 public:
  Softcap(const Steps<Real>& steps, const ScoreRule& rule, int tile_keys)
      : steps_(steps),
        cap_(static_cast<Real>(rule.softcap)),
        derivatives_(Scratch<Real>::panels(kLanes, cap_ != 0 ? tile_keys : 0)) {}

  void apply(Interval keys, Real* scores) {
    if (cap_ != 0) steps_.cap(scores, keys.size(), cap_, derivatives_.row(0));
  }

  /// Takes gradients back through the latest apply().
  void chain(Interval keys, Real* gradients) const {
    if (cap_ != 0) steps_.scale_by(gradients, keys.size(), derivatives_.row(0));
  }

 private:
  const Steps<Real>& steps_;
  Real cap_;
  Scratch<Real> derivatives_;
};

template <class Real>
class AddedBias {
 public:
  AddedBias(const Arithmetic<Real>& steps, const Bias& bias, int tile_keys)
      : steps_(steps),
        given_(bias.given),
        bias_(bias.view, bias, steps),
        rows_(Scratch<Real>::rows(given_ ? kLanes : 0, tile_keys)),
        panel_(Scratch<Real>::panels(given_ ? kLanes : 0, tile_keys)) {}

  /// `places` are those of the panel's lanes.
  void apply(const Place* places, int lanes, GlobalRows keys, Real* scores) {
    if (!given_) return;
    for (int lane = 0; lane < lanes; ++lane) bias_.load(places[lane], keys, rows_.row(lane));
    steps_.transpose(rows_.from_row(0), lanes, keys.count, panel_.panel());
    steps_.add_row(panel_.row(0), keys.count * kLanes, scores, 1);
  }

 private:
  const Steps<Real>& steps_;
  bool given_;
  BiasRows<Real> bias_;
  Scratch<Real> rows_, panel_;
};

template <class Real>
class Alibi {
 public:
  Alibi(const Steps<Real>& steps, const ScoreRule& rule, int most_lanes)
      : steps_(steps),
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

  void apply(int first_lane, GlobalRows keys, Real* scores) const {
    if (head_slopes_ == nullptr) return;
    steps_.penalise(scores, keys.count, keys.first, keys.step, &own_keys_[first_lane],
                    &slopes_[first_lane]);
  }

 private:
  const Steps<Real>& steps_;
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

  void load(Interval tile, const RowMap& keys) {
    if (!rule_.on()) return;
    first_key_ = tile.begin;
    const auto [first, step, count] = keys.global(tile);
    for (int i = 0; i < count; ++i) key_words_[i] = Dropout::word(key_stream_, first + i * step);
  }

  /// For weights, and for their gradients.
  void apply(int first_lane, Interval keys, Real* values) const {
    if (!rule_.on()) return;
    steps_.drop(values, keys.size(), rule_, &query_words_[first_lane],
                &key_words_[keys.begin - first_key_]);
  }

 private:
  const Steps<Real>& steps_;
  Dropout rule_;
  u64 key_stream_;
  std::vector<u32> query_words_, key_words_;
  int first_key_ = 0;
};

}  // namespace foveal::cpu
