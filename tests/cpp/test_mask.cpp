#include <gtest/gtest.h>

#include "core/mask.h"
#include "reference.h"

namespace foveal::test {
namespace {

std::vector<Visibility> all_visibilities() {
  std::vector<Visibility> all;
  const std::vector<std::optional<std::int64_t>> chunks{std::nullopt, 1, 3, 4, 20};
  for (const bool causal : {false, true}) {
    for (const int left : {-1, 0, 1, 3, 20}) {
      for (const int right : {-1, 0, 2, 20}) {
        for (const auto chunk : chunks) {
          for (const int keep_first : {0, 1, 4, 20}) {
            all.push_back({causal, left, right, chunk, keep_first, Align::end});
            all.push_back({causal, left, right, chunk, keep_first, Align::start});
          }
        }
      }
    }
  }
  return all;
}

/// Calls `check(visibility, queries, keys)` on small documents, up to the first that fails.
template <class Check>
void for_all_documents(const Check& check) {
  for (const Visibility& v : all_visibilities()) {
    for (int queries = 0; queries < 10; ++queries) {
      for (int keys = 0; keys < 10; ++keys) {
        check(v, Interval{5, 5 + queries}, Interval{11, 11 + keys});
        ASSERT_FALSE(testing::Test::HasFailure())
            << queries << " queries, " << keys << " keys, causal " << v.causal << ", window "
            << v.window_left << " " << v.window_right << ", chunk " << v.chunk.value_or(0)
            << ", keep_first " << v.keep_first << ", end-aligned " << (v.align == Align::end);
      }
    }
  }
}

bool holds(Interval interval, int row) { return interval.begin <= row && row < interval.end; }

bool lies_within(Interval inner, Interval outer) {
  return outer.begin <= inner.begin && inner.begin <= inner.end && inner.end <= outer.end;
}

bool never_decreases(Interval from, Interval to) {
  return from.begin <= to.begin && from.end <= to.end;
}

TEST(MaskRule, BothDirectionsMatchTheDefinition) {
  for_all_documents([](const Visibility& visibility, Interval queries, Interval keys) {
    const MaskRule rule = mask_rule(visibility);
    for (int i = queries.begin; i < queries.end; ++i) {
      const VisibleKeys seen = rule.keys_seen_by(i, queries, keys);
      for (int j = keys.begin; j < keys.end; ++j) {
        const bool expected =
            sees(visibility, i - queries.begin, j - keys.begin, queries.size(), keys.size());
        ASSERT_EQ(holds(seen.kept, j) || holds(seen.band, j), expected) << i << " " << j;
        ASSERT_EQ(holds(rule.queries_seeing(j, queries, keys), i), expected) << i << " " << j;
      }
    }
  });
}

TEST(MaskRule, KeyIntervalsStayInOrder) {
  for_all_documents([](const Visibility& visibility, Interval queries, Interval keys) {
    const MaskRule rule = mask_rule(visibility);
    const VisibleKeys first = rule.keys_seen_by(queries.begin, queries, keys);
    VisibleKeys previous = first;
    for (int i = queries.begin; i < queries.end; ++i) {
      const VisibleKeys seen = rule.keys_seen_by(i, queries, keys);
      ASSERT_TRUE(lies_within(seen.kept, keys) && lies_within(seen.band, keys)) << i;
      ASSERT_LE(seen.kept.end, first.band.begin) << i;
      ASSERT_TRUE(never_decreases(previous.kept, seen.kept)) << i;
      ASSERT_TRUE(never_decreases(previous.band, seen.band)) << i;
      previous = seen;
    }
  });
}

TEST(MaskRule, QueryIntervalsFallBackOnlyAfterTheKeptKeys) {
  for_all_documents([](const Visibility& visibility, Interval queries, Interval keys) {
    const MaskRule rule = mask_rule(visibility);
    Interval previous{queries.begin, queries.begin};
    for (int j = keys.begin; j < keys.end; ++j) {
      const Interval seeing = rule.queries_seeing(j, queries, keys);
      ASSERT_TRUE(lies_within(seeing, queries)) << j;
      if (j - keys.begin == visibility.keep_first) previous.end = queries.begin;
      ASSERT_TRUE(never_decreases(previous, seeing)) << j;
      previous = seeing;
    }
  });
}

TEST(MaskRule, HoldsAtTheLargestRowCount) {
  const Interval rows{0, Shape::kMaxRows};
  const int last = rows.end - 1;
  const MaskRule rule = mask_rule({.window_left = 7, .window_right = rows.end, .keep_first = 2});
  const VisibleKeys seen = rule.keys_seen_by(last, rows, rows);
  EXPECT_EQ(seen.kept.end, 2);
  EXPECT_EQ(seen.band.begin, last - 7);
  EXPECT_EQ(seen.band.end, rows.end);
  EXPECT_EQ(rule.queries_seeing(last, rows, rows).size(), rows.size());
}

}  // namespace
}  // namespace foveal::test
