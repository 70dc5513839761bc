#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "gpu/schedule/dense.h"

namespace foveal::gpu {
namespace {

struct Kernel final : Variant {
  [[nodiscard]] int fusion_break_even(const Call&) const override { return 0; }
  void launch(const Launcher&, const Call&, const PassParams&, const SelectPlan&, const View&,
              const View&) const override {}
};

Call random_call(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Call call;
  call.shape = {1 + below(3), 1 + below(40), 1 + below(40), 1, 1, 64, 64};
  if (below(2) == 0) call.shape.k_rows = call.shape.q_rows;
  call.queries.rows = call.shape.q_rows;
  call.keys.rows = call.shape.k_rows;
  call.mask.causal = below(2) == 0;
  call.mask.align_end = below(2) == 0;
  if (below(2) == 0) call.mask.left = below(20);
  if (below(2) == 0) call.mask.right = below(20);
  return call;
}

Interval seen_by(const Call& call, bool query, int row) {
  const Interval queries{0, call.shape.q_rows};
  const Interval keys{0, call.shape.k_rows};
  return query ? call.mask.keys_seen_by(row, queries, keys).band
               : call.mask.queries_seeing(row, queries, keys);
}

/// Each visible pair lies in one tile, and a tile without a mask holds only visible pairs.
void expect_exact_cover(const Call& call, const WorkList& list, int splits, bool in_tail) {
  const DenseWork work = dense_work(call, list, splits);
  std::vector<int> met(static_cast<std::size_t>(call.shape.batch) * work.resident_rows);
  for (u32 index = 0; index < work.items; ++index) {
    const Item item = work.item(list, index, in_tail);
    ASSERT_GT(item.tiles, 0);
    for (int row = item.row; row < item.row + item.rows; ++row) {
      const Interval seen = seen_by(call, list.of_queries, row);
      ASSERT_EQ(work.seen_by(row).begin, seen.begin);
      ASSERT_EQ(work.seen_by(row).end, seen.end);
      for (int tile = 0; tile < item.tiles; ++tile) {
        const int first = item.band_begin + tile * list.tile_rows;
        const int pairs =
            greater(lesser(first + list.tile_rows, seen.end) - greater(first, seen.begin), 0);
        met.at(item.batch * work.resident_rows + row) += pairs;
        if (item.clear_tiles.begin <= tile && tile < item.clear_tiles.end) {
          ASSERT_EQ(pairs, list.tile_rows);
        }
      }
    }
  }
  for (int row = 0; row < std::ssize(met); ++row)
    ASSERT_EQ(met[row], seen_by(call, list.of_queries, row % work.resident_rows).size());
}

bool all_see(const Call& call, bool queries) {
  for (int row = 0; row < (queries ? call.shape.q_rows : call.shape.k_rows); ++row) {
    if (seen_by(call, queries, row).empty()) return false;
  }
  return true;
}

TEST(DenseWork, ItemsCoverWhatTheMaskShows) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp): it must repeat.
  int dense = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    SCOPED_TRACE(trial);
    const Call call = random_call(random);
    const bool of_queries = trial % 2 == 0;
    const int splits = of_queries ? 1 + trial % 3 : 1;
    Kernel kernel;
    kernel.pass = of_queries ? Pass::forward : Pass::dq_dk_dv;
    kernel.block_rows = 1 + static_cast<int>(random() % 12);
    kernel.tile_rows = 1 + static_cast<int>(random() % 12);
    kernel.computes_items = true;
    const Launch launch{&kernel};
    const bool taken = is_dense(call, {&launch, 1}, splits);
    const bool no_empty_row = all_see(call, true) && all_see(call, of_queries);
    if (splits == 1 || !no_empty_row) {
      ASSERT_EQ(taken, no_empty_row);
    }
    if (!taken) continue;
    ++dense;
    for (const bool in_tail : {false, true})
      expect_exact_cover(call, launch.work_list(call), splits, in_tail);
    if (HasFailure()) return;
  }
  EXPECT_GT(dense, 2000);
}

}  // namespace
}  // namespace foveal::gpu
