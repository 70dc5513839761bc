// The bias's gradient: the gradients of the logits, summed over the axes that the bias lacks.
// Nothing here allocates or computes unless it is wanted.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "cpu/add_order.h"
#include "cpu/tiles.h"

namespace foveal::cpu {

/// The sums that all items add to, in the bias's own shape.
template <class Real>
class BiasSums {
 public:
  BiasSums(const Inputs<Real>& inputs, const BiasView& dbias)
      : in_(inputs),
        shape_(inputs.bias.shape),
        dbias_(dbias),
        order_(wanted() ? inputs.items() : 0) {
    if (!wanted()) return;
    const i64 size = rows() * shape_.k_rows;
    if (shape_.q_rows > 1 && shape_.k_rows > 1) {
      short_sums_.resize(size);
    } else {
      long_sums_.resize(size);
    }
  }

  [[nodiscard]] bool wanted() const { return dbias_.data != nullptr; }
  [[nodiscard]] bool per_key() const { return shape_.k_rows > 1; }

  /// Runs `step`, which may add() to the keys below `end`, after the earlier items have.
  template <class Step>
  void in_order(i64 item, int end, const Step& step) {
    order_.run(item, item - (shape_.heads > 1 ? in_.shape.kv_heads : 1), end, step);
  }

  template <class Value>
  void add(Place place, GlobalRows keys, const Value* values) {
    const i64 row = row_of(place) * shape_.k_rows;
    const auto add_to = [&](auto* sums) {
      for (int i = 0; i < keys.count; ++i) sums[row + keys.first + i * keys.stride] += values[i];
    };
    if (long_sums_.empty()) {
      add_to(short_sums_.data());
    } else {
      add_to(long_sums_.data());
    }
  }

  void store(int threads) {
    if (!wanted()) return;
    if (short_sums_.empty()) short_sums_.assign(long_sums_.begin(), long_sums_.end());
    const TensorRows<Real> dbias(dbias_, shape_.k_rows, in_.bias, in_.steps);
    for_each_row(threads, shape_.batch, shape_.q_rows, [&](int batch, int row) {
      for (int head = 0; head < shape_.heads; ++head) {
        const Place place{batch, row, head};
        const Real* sums = &short_sums_[row_of(place) * shape_.k_rows];
        if (in_.ring_step.given()) {
          Real* total = static_cast<Real*>(dbias_.data) + dbias_.offset(batch, head, row, 0);
          in_.steps.add_row(sums, shape_.k_rows, total, dbias_.key_stride);
        } else {
          dbias.store(place, sums);
        }
      }
    });
  }

 private:
  [[nodiscard]] i64 rows() const { return i64{shape_.batch} * shape_.heads * shape_.q_rows; }

  [[nodiscard]] i64 row_of(Place place) const {
    const auto along = [](int length, int index) -> i64 { return length > 1 ? index : 0; };
    const i64 matrix =
        along(shape_.batch, place.batch) * shape_.heads + along(shape_.heads, place.head);
    return matrix * shape_.q_rows + along(shape_.q_rows, place.row);
  }

  const Inputs<Real>& in_;
  BiasShape shape_;
  BiasView dbias_;
  AddOrder order_;
  std::vector<Real> short_sums_;   ///< Over the batch and the heads at most.
  std::vector<double> long_sums_;  ///< Over tokens too: few sums, of very many terms.
};

/// One thread's share of the sums.
template <class Real>
class BiasShare {
 public:
  BiasShare(const Inputs<Real>& inputs, const TileWalk<Real>& walk, BiasSums<Real>& sums)
      : in_(inputs),
        walk_(walk),
        sums_(sums),
        // A transposition writes up to 3 columns too many.
        rows_(Scratch<Real>::rows(sums.wanted() ? in_.plan.most_lanes : 0, in_.tile_keys() + 3)),
        lane_totals_(sums.wanted() ? in_.plan.most_lanes : 0) {}

  /// Keeps the gradients of a patch's logits until its tile ends.
  void keep(const Patch& patch, Matrix<Real> gradients) {
    if (!sums_.wanted()) return;
    in_.steps.transpose(gradients, patch.keys.size(), patch.panel.lanes,
                        {rows_.row(patch.panel.first) + patch.tile_row, rows_.pitch()});
  }

  void end_tile(i64 item, Interval tile) {
    if (!sums_.wanted()) return;
    if (sums_.per_key()) {
      sums_.in_order(item, walk_.end_row(tile), [&] {
        for_each_lane(tile, [&](int lane, Interval keys, const Real* values) {
          if (keys.empty()) return;
          walk_.for_each_run(keys, [&](Interval run, GlobalRows rows) {
            sums_.add(walk_.query_place(lane), rows, values + (run.begin - keys.begin));
          });
        });
      });
    } else {
      for_each_lane(tile, [&](int lane, Interval keys, const Real* values) {
        for (int i = 0; i < keys.size(); ++i) lane_totals_[lane] += values[i];
      });
    }
  }

  void end_item(i64 item) {
    if (!sums_.wanted()) return;
    sums_.in_order(item, std::numeric_limits<int>::max(), [&] {
      if (sums_.per_key()) return;
      for (int lane = 0; lane < walk_.block().lanes; ++lane) {
        sums_.add(walk_.query_place(lane), {.count = 1}, &lane_totals_[lane]);
        lane_totals_[lane] = 0;
      }
    });
  }

 private:
  template <class Visitor>
  void for_each_lane(Interval tile, const Visitor& visit) const {
    for (int lane = 0; lane < walk_.block().lanes; ++lane) {
      const Interval keys = walk_.visible_in_patch(lane);
      visit(lane, keys, rows_.row(lane) + (keys.begin - tile.begin));
    }
  }

  const Inputs<Real>& in_;
  const TileWalk<Real>& walk_;
  BiasSums<Real>& sums_;
  Scratch<Real> rows_;               ///< [lane, key of the tile].
  std::vector<double> lane_totals_;  ///< For a bias without a key axis.
};

}  // namespace foveal::cpu
