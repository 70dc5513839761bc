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

bool is_unseen(const WorkList& list, const Item& item, int key, int tile) {
  return key - item.row < list.block_rows / 2 ? tile >= item.tiles - item.unseen.last_by_lower
                                              : tile < item.unseen.first_by_upper;
}

/// Each visible pair lies in one tile, which its warpgroup does not skip. A tile without a mask
/// holds only visible pairs.
void expect_exact_cover(const Call& call, const WorkList& list, int splits, bool in_tail,
                        u32 streak) {
  DenseWork work = dense_work(call, list, splits);
  work.streak = streak;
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
        if (!list.of_queries && is_unseen(list, item, row, tile)) {
          ASSERT_EQ(pairs, 0);
        }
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

TEST(DenseWork, StreaksInterleaveCopiesOfAList) {
  std::vector<u32> order;
  for (u32 number = 0; number < 10; ++number) {
    const Interleaved place(5, 2, 3, number);
    order.push_back(10 * place.copy + place.entry);
  }
  EXPECT_EQ(order, (std::vector<u32>{0, 1, 2, 10, 11, 12, 3, 4, 13, 14}));
}

TEST(DenseWork, ACausalDocumentStartsWithItsShortBlock) {
  Call call;
  call.shape = {1, 420, 420, 1, 1, 128, 128};
  call.mask.causal = true;
  Kernel kernel;
  kernel.block_rows = 192;
  kernel.tile_rows = 64;
  const WorkList list = Launch{&kernel}.work_list(call);
  const DenseWork work = dense_work(call, list, 1);
  std::vector<std::pair<int, int>> rows_and_tiles;
  for (u32 index = 0; index < work.items; ++index) {
    const Item item = work.item(list, index, false);
    rows_and_tiles.emplace_back(item.rows, item.tiles);
  }
  EXPECT_EQ(rows_and_tiles, (decltype(rows_and_tiles){{164, 7}, {192, 4}, {64, 1}}));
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
      expect_exact_cover(call, launch.work_list(call), splits, in_tail, 1 + trial % 5);
    if (HasFailure()) return;
  }
  EXPECT_GT(dense, 2000);
}

}  // namespace
}  // namespace foveal::gpu
