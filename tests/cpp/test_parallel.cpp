#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "parallel/spans.h"
#include "parallel/traffic.h"
#include "reference.h"

namespace foveal::test {
namespace {

using parallel::Batch;
using parallel::Lengths;
using parallel::Placement;
using parallel::Traffic;
using Rows = std::vector<int>;

constexpr const char* kLayouts[] = {"balanced", "contiguous", "zigzag", "document_zigzag",
                                    "striped"};

Placement place(const Batch& batch, const char* layout, int ranks, int multiple_of = 1) {
  return parallel::place(batch, parallel::layout_named(layout), ranks, multiple_of);
}

Rows global_rows(const std::vector<parallel::Run>& runs, int stride) {
  Rows rows;
  for (const auto& run : runs) {
    for (int i = 0; i < run.rows; ++i) rows.push_back(run.global + i * stride);
  }
  return rows;
}

Rows held_by(const Placement& placement, int rank) {
  return global_rows(placement.held[rank], placement.stride);
}

/// Two batch rows with the same slots and different real lengths, or one.
Batch random_batch(std::mt19937& random) {
  std::vector<i64> slots(random() % 6);
  for (i64& slot : slots) slot = static_cast<i64>(random() % 24);
  const Lengths lengths(1 + random() % 2, slots);
  Lengths real = lengths;
  for (auto& row : real) {
    for (i64& length : row) length -= std::min(length, static_cast<i64>(random() % 3));
  }
  return {lengths, real};
}

Visibility random_visibility(std::mt19937& random) {
  const auto often_none = [&] { return greater<i64>(static_cast<i64>(random() % 12) - 5, -1); };
  Visibility visibility{random() % 2 == 0, often_none(), often_none()};
  if (random() % 3 == 0) visibility.chunk = 1 + random() % 7;
  if (random() % 3 == 0) visibility.keep_first = static_cast<i64>(random() % 5);
  return visibility;
}

/// Calls `check(batch, placement, random)` for every layout, pooled and not.
template <class Check>
void for_many_placements(const Check& check) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed)
  for (int trial = 0; trial < 300; ++trial) {
    const Batch batch = random_batch(random);
    const int ranks = 1 + trial % 6;
    for (const char* layout : kLayouts) {
      const Placement placement = place(batch, layout, ranks, trial % 5 == 0 ? 4 : 1);
      check(batch, placement, random);
      if (ranks % 2 == 0) check(batch, pool(placement, 2), random);
      ASSERT_FALSE(testing::Test::HasFailure()) << layout << ", trial " << trial;
    }
  }
}

/// As a user gives them. Without any, they hide nothing.
struct GivenSpans {
  int rows = 1;
  int ranges = 0;
  Rows query{};
  Rows key{};

  [[nodiscard]] bool show(std::size_t row, int total, int i, int j) const {
    const auto holds = [](const Rows& ends, std::size_t span, int x) {
      return ends[2 * span] <= x && x < ends[2 * span + 1];
    };
    const std::size_t first = row % rows * total;
    const std::size_t own = (first + i) * ranges;
    return (query.empty() || holds(query, own, j) || holds(query, own + ranges - 1, j)) &&
           (key.empty() || holds(key, first + j, i));
  }

  [[nodiscard]] Batch added_to(const Batch& batch) const {
    return batch.with_spans(rows, query, key);
  }
};

/// Unordered, overlapping, empty, reversed and out of range. None is longer than `longest`.
GivenSpans random_spans(int total, int longest, std::mt19937& random) {
  GivenSpans spans{1 + static_cast<int>(random() % 2), static_cast<int>(random() % 3)};
  const auto draw = [&](Rows& ends, int count) {
    for (int span = 0; span < spans.rows * total * count; ++span) {
      ends.push_back(static_cast<int>(random() % (total + 8)) - 6);
      ends.push_back(ends.back() + static_cast<int>(random() % (longest + 3)) - 2);
    }
  };
  draw(spans.query, spans.ranges);
  if (spans.ranges == 0 || random() % 2 == 0) draw(spans.key, 1);
  return spans;
}

/// In how many batch rows a query sees a key, straight from the definition of the mask.
int sightings(const Batch& batch, const Visibility& visibility, const GivenSpans& spans, int query,
              int key) {
  int count = 0;
  for (std::size_t row = 0; row < std::max<std::size_t>(batch.documents.size(), spans.rows);
       ++row) {
    for (const auto [begin, end] : batch.documents[row % batch.documents.size()]) {
      if (begin <= std::min(query, key) && std::max(query, key) < end &&
          spans.show(row, batch.total, query, key) &&
          sees(visibility, query - begin, key - begin, end - begin, end - begin)) {
        ++count;
      }
    }
  }
  return count;
}

void expect_exact_traffic(const Batch& batch, const Placement& placement,
                          const Visibility& visibility, const GivenSpans& spans = {}) {
  const Traffic traffic(placement, batch, mask_rule(visibility));
  const int ranks = placement.ranks();
  Rows distances;
  for (int distance = 1; distance < ranks; ++distance) {
    bool used = false;
    for (int owner = 0; owner < ranks; ++owner) {
      const int receiver = (owner + distance) % ranks;
      const Rows queries = held_by(placement, receiver);
      const Rows keys = held_by(placement, owner);
      Rows seen;
      std::ranges::copy_if(keys, std::back_inserter(seen), [&](int key) {
        return std::ranges::any_of(queries, [&](int query) {
          return sightings(batch, visibility, spans, query, key) > 0;
        });
      });
      const auto runs = traffic.needed(receiver, owner);
      ASSERT_EQ(global_rows(runs, placement.stride), seen);
      for (const auto& run : runs) ASSERT_EQ(keys[run.local], run.global);
      used = used || !runs.empty();
    }
    if (used) distances.push_back(distance);
  }
  ASSERT_EQ(traffic.distances(), distances);
}

/// `work` is that of each row.
double busiest_over_mean(Rows work, const Placement& placement) {
  work.resize(static_cast<std::size_t>(placement.ranks()) * placement.rows);
  double most = 0;
  for (int rank = 0; rank < placement.ranks(); ++rank) {
    double sum = 0;
    for (const int row : held_by(placement, rank)) sum += work[row];
    most = std::max(most, sum);
  }
  return most * placement.ranks() / std::accumulate(work.begin(), work.end(), 0.0);
}

TEST(Runs, AreCutPackedAndOrdered) {
  using parallel::Runs;
  const Runs own{{0, 1, 2}, {2, 21, 5}};
  EXPECT_EQ(parallel::halves(own, 4), std::pair(Runs{{0, 1, 2}, {2, 21, 1}}, Runs{{3, 25, 4}}));
  const Runs packed = parallel::end_to_end(parallel::in_global_order({{7, 30, 2}, {1, 9, 3}}), 10);
  EXPECT_EQ(packed, (Runs{{10, 9, 3}, {13, 30, 2}}));
  EXPECT_EQ(parallel::pieces(packed).back().local, 15);
  EXPECT_EQ(parallel::pieces({}).back().global, Piece::kEnd);
}

TEST(Placement, DealsEveryRowOnceAndInOrder) {
  for_many_placements([](const Batch& batch, const Placement& placement, std::mt19937&) {
    Rows all;
    for (int rank = 0; rank < placement.ranks(); ++rank) {
      const Rows rows = held_by(placement, rank);
      ASSERT_EQ(std::ssize(rows), placement.rows);
      ASSERT_TRUE(std::ranges::is_sorted(rows));
      all.insert(all.end(), rows.begin(), rows.end());
    }
    ASSERT_GE(std::ssize(all), batch.total);
    std::ranges::sort(all);
    for (int row = 0; row < std::ssize(all); ++row) ASSERT_EQ(all[row], row);
  });
}

TEST(Placement, FixedLayoutsAreTheUsualOnes) {
  const Batch batch({{4, 8}}, {});
  EXPECT_EQ(held_by(place(batch, "contiguous", 2), 1), (Rows{6, 7, 8, 9, 10, 11}));
  EXPECT_EQ(held_by(place(batch, "zigzag", 2), 0), (Rows{0, 1, 2, 9, 10, 11}));
  EXPECT_EQ(held_by(place(batch, "document_zigzag", 2), 0), (Rows{0, 3, 4, 5, 10, 11}));
  EXPECT_EQ(held_by(place(batch, "striped", 2), 1), (Rows{1, 3, 5, 7, 9, 11}));
}

TEST(Placement, RowsFollowFromTheTotalAlone) {
  for (const char* layout : kLayouts) {
    for (const Lengths& lengths : {Lengths{{2999}}, {{1, 1, 1, 2996}}, {{1499, 1500}}}) {
      EXPECT_EQ(place({lengths, {}}, layout, 4).rows, 750);
      EXPECT_EQ(place({lengths, {}}, layout, 4, 128).rows, 768);
    }
  }
}

TEST(Placement, PoolsHoldTheRowsOfTheirMembers) {
  const Batch batch({{9, 8, 8, 12, 8, 12}}, {});
  for (const char* layout : kLayouts) {
    const Placement placement = place(batch, layout, 6);
    Rows rows;
    for (const int rank : {3, 4, 5}) {
      std::ranges::copy(held_by(placement, rank), std::back_inserter(rows));
    }
    std::ranges::sort(rows);
    EXPECT_EQ(held_by(pool(placement, 3), 1), rows) << layout;
  }
}

TEST(Placement, BalancedEvensCausalWork) {
  std::vector<i64> one_long(2000, 100);
  one_long[700] = 60000;
  for (const auto& lengths : {{131072}, {100001, 7, 30000}, one_long}) {
    const Batch batch({lengths}, {});
    Rows work(batch.total);
    for (const auto [begin, end] : batch.documents[0]) {
      std::iota(work.begin() + begin, work.begin() + end, 1);
    }
    for (const int ranks : {2, 3, 8, 64}) {
      EXPECT_LE(busiest_over_mean(work, place(batch, "balanced", ranks)), 1.05)
          << lengths.size() << " documents, " << ranks << " ranks";
    }
  }
}

TEST(Placement, BalancedEvensTheWorkOfATree) {
  // Prompts with 8 replies each, in one document.
  GivenSpans tree;
  Rows work;
  for (const int prompt : {5200, 900, 3100, 2600}) {
    const auto add = [&](int length, int above, int subtree) {
      const int end = static_cast<int>(work.size()) + subtree;
      for (int row = 1; row <= length; ++row) {
        work.push_back(above + row);
        tree.key.insert(tree.key.end(), {0, end});
      }
    };
    const Rows replies{310, 1150, 480, 95, 720, 540, 1600, 260};
    add(prompt, 0, std::accumulate(replies.begin(), replies.end(), prompt));
    for (const int reply : replies) add(reply, prompt, reply);
  }
  const Batch batch({{std::ssize(work)}}, {});
  EXPECT_GE(busiest_over_mean(work, place(batch, "balanced", 8)), 1.2);
  for (const int ranks : {2, 3, 8, 32}) {
    EXPECT_LE(busiest_over_mean(work, place(tree.added_to(batch), "balanced", ranks)), 1.05)
        << ranks;
  }
}

TEST(Spans, CountTheKeysThatEachQuerySees) {
  std::mt19937 random(2);  // NOLINT(*-random-generator-seed)
  for (int trial = 0; trial < 300; ++trial) {
    const Batch batch = random_batch(random);
    const GivenSpans spans = random_spans(batch.total, batch.total, random);
    std::vector<i64> expected(batch.total);
    for (int query = 0; query < batch.total; ++query) {
      for (int key = 0; key < batch.total; ++key) {
        expected[query] += sightings(batch, {.causal = !spans.key.empty()}, spans, query, key);
      }
    }
    ASSERT_EQ(count_keys_seen(spans.added_to(batch)), expected) << trial;
  }
}

TEST(Spans, MustFitTheBatch) {
  const Batch batch({{2}, {1, 1}}, {});
  EXPECT_THROW((void)batch.with_spans(3, {}, Rows(12)), std::invalid_argument);
  EXPECT_THROW((void)batch.with_spans(2, {}, Rows(4)), std::invalid_argument);
  EXPECT_THROW((void)batch.with_spans(1, Rows(6), {}), std::invalid_argument);
}

TEST(Traffic, ListsExactlyTheKeysThatAreSeen) {
  for_many_placements([](const Batch& batch, const Placement& placement, std::mt19937& random) {
    expect_exact_traffic(batch, placement, random_visibility(random));
    const GivenSpans spans = random_spans(batch.total, random() % 2 == 0 ? 5 : 60, random);
    expect_exact_traffic(spans.added_to(batch), placement, random_visibility(random), spans);
  });
}

TEST(Traffic, FollowsSpansOverThousandsOfRows) {
  std::mt19937 random(3);  // NOLINT(*-random-generator-seed)
  GivenSpans spans{.ranges = 1};
  constexpr int kTotal = 4500;
  for (int row = 0; row < kTotal; ++row) {
    const int first = static_cast<int>(random() % kTotal);
    spans.query.insert(spans.query.end(), {first, first + static_cast<int>(random() % kTotal)});
    spans.key.insert(spans.key.end(), {first, first + static_cast<int>(random() % 4)});
  }
  const Batch batch = spans.added_to({{{kTotal}}, {}});
  expect_exact_traffic(batch, place(batch, "balanced", 2), {}, spans);
}

TEST(Traffic, EnclosingMaskCoversAnyDocuments) {
  for_many_placements([](const Batch& batch, const Placement& placement, std::mt19937& random) {
    const MaskRule mask = mask_rule(random_visibility(random));
    const Traffic exact(placement, batch, mask);
    const Traffic blind(placement, Batch({{batch.total}}, {}), parallel::enclosing(mask));
    for (int receiver = 0; receiver < placement.ranks(); ++receiver) {
      for (int owner = 0; owner < placement.ranks(); ++owner) {
        ASSERT_TRUE(
            std::ranges::includes(global_rows(blind.needed(receiver, owner), placement.stride),
                                  global_rows(exact.needed(receiver, owner), placement.stride)));
      }
    }
  });
}

}  // namespace
}  // namespace foveal::test
