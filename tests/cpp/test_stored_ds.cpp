#include <gtest/gtest.h>

#include <random>

#include "gpu/schedule/accumulators.h"
#include "schedules.h"

namespace foveal::gpu {
namespace {

bool stores(const Schedule& schedule) { return schedule.front().stored_ds.given(); }

class Draws {
 public:
  int from(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }

  MaskRule mask() {
    MaskRule mask;
    mask.causal = from(0, 1) == 1;
    mask.align_end = from(0, 1) == 1;
    if (from(0, 2) == 0) mask.left = from(0, 700);
    if (from(0, 2) == 0) mask.right = from(0, 700);
    if (from(0, 3) == 0) mask.chunk = from(1, 900);
    return mask;
  }

 private:
  std::mt19937 random_{5};  // NOLINT(cert-msc32-c,cert-msc51-cpp): the cases must repeat.
};

TEST(StoredDs, ASlabHoldsEveryQueryThatSeesOneOfItsKeys) {
  Draws draws;
  for (int trial = 0; trial < 300; ++trial) {
    const MaskRule mask = draws.mask();
    const Interval queries{draws.from(0, 99), draws.from(100, 999)};
    const Interval keys{draws.from(0, 99), draws.from(100, 999)};
    const int fold_log2 = draws.from(0, kMaxFoldLog2);
    for (int key = keys.begin; key < keys.end; ++key) {
      const Slab slab = cut_slab(mask, queries, keys, (key - keys.begin) / Slab::kKeys, fold_log2);
      ASSERT_LT((key - keys.begin) % Slab::kKeys, slab.keys);
      const Interval seeing = mask.queries_seeing(key, queries, keys);
      if (seeing.empty()) continue;
      ASSERT_EQ((slab.first_query - queries.begin) % Slab::kGroupRows, 0) << trial;
      ASSERT_LE(slab.first_query, seeing.begin) << trial;
      ASSERT_LT(slab.group_at(seeing.end - 1, fold_log2), slab.groups) << trial;
    }
  }
}

TEST(StoredDs, AWarpgroupSkipsNoTileOfItsSlab) {
  Draws draws;
  int skipped = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const MaskRule mask = draws.mask();
    const Interval queries{draws.from(0, 99), draws.from(100, 999)};
    const Interval keys{0, 2 * Slab::kKeys};
    const Slab lower = cut_slab(mask, queries, keys, 0, 0);
    const Slab upper = cut_slab(mask, queries, keys, 1, 0);
    const int lower_end = mask.queries_seeing(Slab::kKeys - 1, queries, keys).end;
    const int upper_end = mask.queries_seeing(keys.end - 1, queries, keys).end;
    WorkList list{};
    list.block_rows = keys.end;
    list.tile_rows = 80 >> draws.from(0, kMaxFoldLog2);
    list.grid = Slab::kGroupRows;
    Item item{};
    item.rows = keys.end;
    item.band_begin = lower.first_query;
    item.tiles = ceil_div(upper_end - item.band_begin, list.tile_rows);
    if (lower.groups == 0 || upper.groups == 0) continue;
    const UnseenTiles unseen =
        unseen_tiles(list, item, mask.queries_seeing(Slab::kKeys, queries, keys).begin, lower_end);
    const auto start_of = [&](int tile) { return item.band_begin + tile * list.tile_rows; };
    ASSERT_LE(start_of(unseen.first_by_upper), upper.first_query) << trial;
    ASSERT_GE(start_of(item.tiles - unseen.last_by_lower), lower_end) << trial;
    skipped += unseen.first_by_upper + unseen.last_by_lower;
  }
  EXPECT_GT(skipped, 2000);
}

TEST(StoredDs, WhereTheHostChoosesThePlannerFindsItsRoundsAndTheyFit) {
  Draws draws;
  int stored_calls = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const int kv_heads = draws.from(1, 16);
    const int dim = 8 * draws.from(17, 64);
    const Shape shape{draws.from(1, 8),
                      draws.from(1, 6000),
                      draws.from(1, 6000),
                      kv_heads * draws.from(1, 8),
                      kv_heads,
                      dim,
                      dim};
    Call call = batch_of(shape);
    call.mask = draws.mask();
    call.deterministic = draws.from(0, 1) == 1;
    const std::vector<Schedule> all = schedules_of(call);
    ASSERT_EQ(all.size(), 1U);
    if (!stores(all[0])) continue;
    ++stored_calls;

    const StoredDs& stored = all[0].front().stored_ds;
    SlabTotals totals{};
    for (int number = 0; number < ceil_div(shape.k_rows, Slab::kKeys); ++number) {
      const u32 groups =
          cut_slab(call.mask, {0, shape.q_rows}, {0, shape.k_rows}, number, stored.fold_log2)
              .groups;
      totals = {totals.slabs + shape.batch, totals.groups + shape.batch * groups,
                std::max(totals.longest, groups)};
    }
    const int rounds = stored.rounds_for(shape.heads, totals);
    ASSERT_EQ(rounds, stored.most_rounds) << trial;
    const int heads = ceil_div(shape.heads / stored.heads_per_item, rounds) * stored.heads_per_item;
    EXPECT_LE(i64{totals.groups} * (heads >> stored.fold_log2), stored.capacity) << trial;
    const i64 rows = i64{shape.q_rows} * shape.heads + i64{2} * shape.k_rows * kv_heads;
    EXPECT_LT(
        i64{stored.capacity} * Slab::kGroupBytes / 4 + Accumulators(call, all[0].back()).total(),
        rows * shape.batch * dim)
        << trial;
  }
  EXPECT_GT(stored_calls, 100);
}

TEST(StoredDs, AnEmptyBatchStoresNothing) {
  Call call = batch_of({0, 16, 16, 4, 4, 128, 128});
  call.bias = {.shape = {0, 4, 16, 16}, .given = true};
  EXPECT_FALSE(stores(schedules_of(call).back()));
}

TEST(StoredDs, WithBoundariesItIsOnlyOffered) {
  Call call = batch_of({1, 32768, 32768, 64, 64, 192, 128});
  call.queries.cu_seqlens.given = call.keys.cu_seqlens.given = true;
  call.queries.slots = call.keys.slots = 31;
  const std::vector<Schedule> all = schedules_of(call);
  ASSERT_EQ(all.size(), 2U);
  EXPECT_FALSE(stores(all[0]));
  EXPECT_TRUE(stores(all[1]));
}

TEST(StoredDs, OptionsThatItCannotServeKeepTheTwoPasses) {
  const Call plain = batch_of({2, 8192, 8192, 16, 8, 256, 256});
  ASSERT_TRUE(stores(schedules_of(plain).back()));
  std::array calls{plain, plain, plain, plain};
  calls[0].precise = true;
  calls[1].invariant = true;
  calls[2].mask.keep_first = 4;
  calls[3].bias = {.shape = {1, 1, 8192, 8192}, .given = true};
  for (const Call& call : calls) EXPECT_FALSE(stores(schedules_of(call).back()));
}

}  // namespace
}  // namespace foveal::gpu
