// The loop that both passes share: one item's queries, in panels, against tiles of keys.
//
// Keys are named by their local rows, or with a selection by their numbers among the GatheredKeys.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "cpu/mask/lane_bits.h"
#include "cpu/mask/selection.h"
#include "cpu/mask/user_mask.h"
#include "cpu/plan.h"
#include "cpu/rows.h"
#include "cpu/scores.h"
#include "cpu/threads.h"

namespace foveal::cpu {

constexpr int kTileKeys = 128;

/// What all threads of either pass read.
template <class Real>
struct Inputs {
  Inputs(const Call& call, const Arithmetic<Real>& arithmetic)
      : steps(arithmetic),
        shape(call.shape),
        ring_step(call.ring_step),
        plan(call),
        q(call.q, shape.dim, call.fp8.on ? steps.native : steps.codec),
        k(call.k, shape.dim, call.fp8.on ? steps.native : steps.codec),
        v(call.v, shape.dim_v, call.fp8.on ? steps.native : steps.codec),
        scale(static_cast<Real>(call.scale)),
        scores(call.scores),
        bias(call.bias),
        dropout(call.dropout),
        reads_rows(call.reads_rows() || call.user_mask.given()),
        invariant(call.invariant),
        precise(call.precise),
        sink(static_cast<const Real*>(call.sink)),
        user_mask(call, steps.mark_lanes, plan.most_lanes, tile_keys()),
        gathered(call, plan, tile_keys()) {}

  /// Item `n` is block `n / kv_heads` with key head `n % kv_heads`.
  [[nodiscard]] i64 items() const { return static_cast<i64>(plan.blocks.size()) * shape.kv_heads; }
  [[nodiscard]] int tile_keys() const { return std::min(kTileKeys, plan.most_keys); }

  /// Where the tile that starts at key `first` must end. Options that read global rows find them
  /// from the tile's first, so their tiles stay within a piece. An invariant call's tiles lie
  /// on a grid from the document's first key, whichever queries share the block.
  [[nodiscard]] int tile_limit(const Block& block, int first) const {
    if (invariant) return first + kTileKeys - (first - block.keys.begin) % kTileKeys;
    return std::min(first + kTileKeys, reads_rows ? ring_step.keys.piece_end(first) : Piece::kEnd);
  }

  /// Calls `visit` with the place of every query that sees no key, such as padding, which is in no
  /// item. A ring step leaves those rows alone.
  template <class Visitor>
  void for_each_blind_query(int threads, const Visitor& visit) const {
    if (plan.blind_rows == 0 || ring_step.given()) return;
    for_each_row(threads, shape.batch, shape.q_rows, [&](int batch, int row) {
      if (!plan.keys_of(batch, row).empty()) return;
      for (int head = 0; head < shape.heads; ++head) visit(Place{batch, row, head});
    });
  }

  Arithmetic<Real> steps;
  Shape shape;
  RingStep ring_step;
  Plan plan;
  TensorRows<Real> q, k, v;
  Real scale;
  ScoreRule scores;
  Bias bias;
  Dropout dropout;
  bool reads_rows;
  bool invariant;
  bool precise;
  const Real* sink;
  VisibleLanes user_mask;  ///< Each thread has a copy.
  GatheredKeys gathered;   ///< Likewise.
};

/// Up to kLanes queries of an item.
struct Panel {
  int first = 0;
  int lanes = 0;

  [[nodiscard]] int end() const { return first + lanes; }
};

/// Where a panel meets a tile: the keys from the first to the last that any of its queries sees.
struct Patch {
  Panel panel;
  Interval keys;
  int tile_row = 0;  ///< Of keys.begin.
};

/// One thread's walk through an item. Lanes past the item's last hold stale values; they are
/// computed along with the others, but never summed into them or stored.
template <class Real>
class TileWalk {
 public:
  explicit TileWalk(const Inputs<Real>& inputs, bool keeps_dots = false)
      : in_(inputs),
        keeps_dots_(keeps_dots),
        places_(in_.plan.most_lanes),
        begin_(in_.plan.most_lanes + kLanes),
        end_(in_.plan.most_lanes + kLanes),
        patch_keys_(ceil_div(in_.plan.most_lanes, kLanes)),
        queries_(Scratch<Real>::panels(in_.plan.most_lanes, in_.shape.dim)),
        keys_(Scratch<Real>::rows(in_.tile_keys(), in_.shape.dim)),
        values_(Scratch<Real>::rows(in_.tile_keys(), in_.shape.dim_v)),
        scores_(Scratch<Real>::panels(kLanes, in_.tile_keys())),
        dots_(Scratch<Real>::panels(kLanes, keeps_dots ? in_.tile_keys() : 0)),
        options_(in_.steps, in_.scores, in_.bias, in_.plan.most_lanes, in_.tile_keys()),
        dropout_(in_.steps, in_.dropout, in_.plan.most_lanes, in_.tile_keys()),
        user_mask_(in_.user_mask),
        gathered_(in_.gathered) {}

  void start(i64 item) {
    block_index_ = item / in_.shape.kv_heads;
    kv_head_ = static_cast<int>(item % in_.shape.kv_heads);
    const int group = in_.shape.group();
    auto row = static_cast<int>(block().first_lane / group);
    auto member = static_cast<int>(block().first_lane % group);
    for (int lane = 0; lane < block().lanes; ++lane) {
      places_[lane] = {block().batch, row, kv_head_ * group + member};
      if (++member == group) {
        member = 0;
        ++row;
      }
    }
    options_.start(block(), places_.data(), in_.ring_step.queries);
    dropout_.start(block(), places_.data(), in_.ring_step.queries);
    user_mask_.start(block(), places_.data());
    gathered_.start(block(), kv_head_, user_mask_);
  }

  [[nodiscard]] i64 block_index() const { return block_index_; }
  [[nodiscard]] const Block& block() const { return in_.plan.blocks[block_index_]; }
  [[nodiscard]] Place query_place(int lane) const { return places_[lane]; }
  [[nodiscard]] int row_of(int key) const { return gathered_.on() ? gathered_.row(key) : key; }
  [[nodiscard]] int end_row(Interval tile) const { return row_of(tile.end - 1) + 1; }
  [[nodiscard]] Place key_place(int key) const { return {block().batch, row_of(key), kv_head_}; }
  [[nodiscard]] const VisibleKeys& visible(int lane) const {
    return in_.plan.keys_of(places_[lane].batch, places_[lane].row);
  }
  /// The keys that a lane may see, among those that its panel scores in the current tile.
  [[nodiscard]] Interval visible_in_patch(int lane) const {
    return cut({begin_[lane], end_[lane]}, patch_keys_[lane / kLanes]);
  }
  [[nodiscard]] const Scratch<Real>& keys() const { return keys_; }
  [[nodiscard]] const Scratch<Real>& values() const { return values_; }
  /// The current patch's scale * dot(q, k), if the walk keeps those.
  [[nodiscard]] const Real* dots() const { return dots_.row(0); }

  template <class Visitor>
  void for_each_panel(const Visitor& visit) const {
    for (int first = 0; first < block().lanes; first += kLanes) {
      visit(Panel{first, std::min(kLanes, block().lanes - first)});
    }
  }

  /// Calls `visit(part, its global rows)` for parts of a tile's `keys`.
  template <class Visitor>
  void for_each_run(Interval keys, const Visitor& visit) const {
    if (gathered_.on()) return gathered_.for_each_run(keys, visit);
    visit(keys, in_.ring_step.keys.global(keys));
  }

  /// `rows` holds the panel's queries, already multiplied by the scale.
  void set_queries(Panel panel, Matrix<Real> rows) {
    in_.steps.transpose(rows, panel.lanes, in_.shape.dim, queries_.panel(panel.first));
  }

  /// Loads each tile of keys and values that the item sees, in ascending order. For each, calls
  /// `on_patch(patch, scores)` for every panel that sees it, and then `on_tile(tile)`.
  template <class OnPatch, class OnTile>
  void run(const OnPatch& on_patch, const OnTile& on_tile) {
    const int lanes = block().lanes;
    if (gathered_.on()) {  // Their bits hold the MaskRule too.
      std::fill_n(begin_.begin(), lanes, 0);
      std::fill_n(end_.begin(), lanes, gathered_.size());
      return run_tiles({0, gathered_.size()}, on_patch, on_tile);
    }
    // A document's kept keys all lie before its bands, so each part needs one interval per lane.
    for (const auto part : {&VisibleKeys::kept, &VisibleKeys::band}) {
      const Interval all =
          user_mask_.within_spans({(visible(0).*part).begin, (visible(lanes - 1).*part).end});
      if (all.empty()) continue;
      for (int lane = 0; lane < lanes; ++lane) {
        begin_[lane] = (visible(lane).*part).begin;
        end_[lane] = (visible(lane).*part).end;
      }
      run_tiles(all, on_patch, on_tile);
    }
  }

  /// result[key, lane] = the dot product of that key's row in `tile` with that lane of `panel`.
  void dot_keys(const Patch& patch, const Scratch<Real>& tile, int columns, Matrix<Real> panel,
                Matrix<Real> result) const {
    in_.steps.multiply({.a = tile.row(patch.tile_row),
                        .a_row_stride = tile.pitch(),
                        .a_depth_stride = 1,
                        .b = panel,
                        .c = result,
                        .rows = patch.keys.size(),
                        .columns = patch.panel.lanes,
                        .depth = columns});
  }

  /// Adds to each lane of `sums` the rows of `tile`, weighted by weights[key, lane].
  void sum_keys(const Patch& patch, const Scratch<Real>& tile, int columns, Matrix<Real> weights,
                Matrix<Real> sums, const Real* decay = nullptr) const {
    in_.steps.multiply({.a = tile.row(patch.tile_row),
                        .a_row_stride = 1,
                        .a_depth_stride = tile.pitch(),
                        .b = weights,
                        .c = sums,
                        .rows = columns,
                        .columns = patch.panel.lanes,
                        .depth = patch.keys.size(),
                        .accumulate = true,
                        .decay = decay});
  }

  /// Applies dropout to weights, or to their gradients.
  void drop(const Patch& patch, Matrix<Real> values) const {
    dropout_.apply(patch.panel.first, patch.tile_row, patch.keys.size(), values.data);
  }

  /// Turns the gradients of the current patch's scores into those of its scaled dot products.
  void chain(const Patch& patch, Matrix<Real> gradients) const {
    options_.chain(patch.keys, gradients.data);
  }

 private:
  template <class OnPatch, class OnTile>
  void run_tiles(Interval all, const OnPatch& on_patch, const OnTile& on_tile) {
    for (int first = all.begin; first < all.end;) {
      const Interval tile{first, std::min(tile_limit(first), all.end)};
      first = tile.end;
      if (!gathered_.on()) user_mask_.load(tile);
      bool loaded = false;
      for_each_panel([&](Panel panel) {
        const Interval keys = patch_keys_[panel.first / kLanes] = keys_seen(panel, tile);
        if (keys.empty()) return;
        if (!std::exchange(loaded, true)) load(tile);
        const Patch patch{panel, keys, keys.begin - tile.begin};
        score(patch);
        on_patch(patch, scores_.panel());
      });
      if (loaded) on_tile(tile);
    }
  }

  [[nodiscard]] int tile_limit(int first) const {
    if (!gathered_.on()) return in_.tile_limit(block(), first);
    if (!in_.invariant) return first + kTileKeys;
    return gathered_.first_from(in_.tile_limit(block(), gathered_.row(first)));
  }

  Interval keys_seen(Panel panel, Interval tile) {
    const int begin = std::clamp(begin_[panel.first], tile.begin, tile.end);
    const Interval keys{begin, std::clamp(end_[panel.end() - 1], begin, tile.end)};
    if (gathered_.on())
      return bits_.narrow(keys, gathered_.seen_by(panel.first, keys.begin), panel.lanes);
    if (!user_mask_.on()) return keys;
    return bits_.narrow(keys, user_mask_.find(panel.first, panel.lanes, keys), panel.lanes);
  }

  void load(Interval tile) {
    if (dropout_.on()) {
      for_each_run(tile, [&](Interval run, GlobalRows rows) {
        dropout_.load(run.begin - tile.begin, rows);
      });
    }
    for (int key = tile.begin; key < tile.end; ++key) {
      const Place place = key_place(key);
      in_.k.load(place, keys_.row(key - tile.begin));
      in_.v.load(place, values_.row(key - tile.begin));
    }
  }

  /// The only place where scores are made, so both passes get the same bits.
  void score(const Patch& patch) {
    const auto [panel, keys, tile_row] = patch;
    dot_keys(patch, keys_, in_.shape.dim, queries_.panel(panel.first), scores_.panel());
    if (keeps_dots_) std::copy_n(scores_.row(0), keys.size() * kLanes, dots_.row(0));
    if (options_.on()) {
      for_each_run(keys, [&](Interval run, GlobalRows rows) {
        options_.apply(places_.data(), patch.panel.first, patch.panel.lanes,
                       run.begin - patch.keys.begin, rows, scores_.row(0));
      });
    }

    // Interval ends never decrease, so every lane sees from the last one's begin to the first one's
    // end.
    const int shared_begin = std::clamp(begin_[panel.end() - 1], keys.begin, keys.end);
    const int shared_end = std::clamp(end_[panel.first], shared_begin, keys.end);
    for (const Interval edge :
         {Interval{keys.begin, shared_begin}, Interval{shared_end, keys.end}}) {
      if (edge.empty()) continue;
      in_.steps.hide(scores_.row(0) + static_cast<i64>(edge.begin - keys.begin) * kLanes,
                     edge.begin, edge.end, &begin_[panel.first], &end_[panel.first]);
    }
    bits_.hide(in_.steps, keys, scores_.row(0));
  }

  const Inputs<Real>& in_;
  bool keeps_dots_;
  i64 block_index_ = 0;
  int kv_head_ = 0;
  std::vector<Place> places_;
  std::vector<int> begin_, end_;
  std::vector<Interval> patch_keys_;  ///< Of each panel, in the current tile.
  Scratch<Real> queries_, keys_, values_, scores_, dots_;
  ScoreOptions<Real> options_;
  DropoutMask<Real> dropout_;
  VisibleLanes user_mask_;
  GatheredKeys gathered_;
  LaneBits bits_;  ///< Of the current patch.
};

}  // namespace foveal::cpu
