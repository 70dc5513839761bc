// Selected keys through the public API, against the booleans that they amount to.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "array.h"
#include "core/basics.h"
#include "foveal/attention.h"

namespace foveal::test {
namespace {

/// out, lse, dq and dk, for values inside the keys and a dout that is q.
std::vector<double> both_passes(const Problem& problem) {
  const auto& q = problem.q.shape;
  const auto& k = problem.k.shape;
  std::vector<double> out(q[0] * q[1] * q[2]), lse(q[0] * q[1]), dq(out), dk(k[0] * k[1] * k[2]);
  const Results results{dense_view(out, DType::float64, {q[0], q[1], q[2]}),
                        dense_view(lse, DType::float64, {q[0], q[1]})};
  forward(problem, results, {.threads = 3});
  backward(problem, results,
           {.dout = problem.q,
            .dq = dense_view(dq, DType::float64, {q[0], q[1], q[2]}),
            .dk = dense_view(dk, DType::float64, {k[0], k[1], k[2]})},
           {.threads = 3});
  for (const auto* more : {&lse, &dq, &dk}) out.insert(out.end(), more->begin(), more->end());
  return out;
}

TEST(SelectedKeys, EqualTheirBooleans) {
  using Limits = std::numeric_limits<i64>;
  constexpr std::array kFar{Limits::min(), -1LL, -(1LL << 32), 1LL << 32, 1LL << 25, Limits::max()};
  for (unsigned seed = 0; seed < 24 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](i64 limit) { return static_cast<i64>(random() % limit); };
    const i64 rows = 1 + below(300), group = std::array{1, 3, 40}[below(3)], heads = 2 * group;
    const i64 key_block = 1 << below(8), query_block = 1 << (below(2) * below(8));
    const i64 groups = 1 + below(2), lists = ceil_div(rows, query_block);
    std::vector<i64> offsets{0, below(rows), rows}, candidates(rows / key_block + 2), indices;
    const i64 count = 1 + below(std::ssize(candidates));
    std::iota(candidates.begin(), candidates.end(), 0);
    for (i64 list = 0; list < lists * groups; ++list) {
      std::ranges::shuffle(candidates, random);
      for (i64 i = 0; i < count; ++i) indices.push_back(below(5) ? candidates[i] : kFar[below(6)]);
    }
    std::vector<std::uint8_t> shown(heads * rows * rows);
    for (i64 pair = 0; pair < heads * rows; ++pair) {
      const i64 head = pair / rows, row = pair % rows, first = row < offsets[1] ? 0 : offsets[1];
      const i64* list = &indices[(row / query_block * groups + head / group % groups) * count];
      for (i64 key = first; key < rows; ++key) {
        shown[pair * rows + key] = std::count(list, list + count, (key - first) / key_block);
      }
    }
    std::vector<double> q(rows * heads * 3), k(rows * 2 * 3);
    for (auto* values : {&q, &k}) {
      std::ranges::generate(*values, [&] { return std::normal_distribution()(random); });
    }

    const Documents documents{.cu_seqlens = dense_view(offsets, DType::int64, {3})};
    Problem selected{.q = dense_view(q, DType::float64, {rows, heads, 3}),
                     .k = dense_view(k, DType::float64, {rows, 2, 3}),
                     .query_documents = documents,
                     .key_documents = documents,
                     .visibility = {.causal = seed % 2 == 0},
                     .invariant = seed % 3 == 0};
    Problem masked = selected;
    selected.select = {dense_view(indices, DType::int64, {lists, groups, count}), key_block,
                       query_block};
    masked.mask.booleans = dense_view(shown, DType::boolean, {heads, rows, rows});
    EXPECT_TRUE(std::ranges::equal(both_passes(selected), both_passes(masked), [](auto a, auto b) {
      return a == b || std::abs(a - b) < 1e-10;
    }));
  }
}

TEST(SelectedKeys, BadOnesAreRefused) {
  std::vector<double> values(2);
  std::vector<int> lists{0, 1, 1, 1};
  const Tensor x = dense_view(values, DType::float64, {2, 1, 1});
  const Tensor first = dense_view(lists, DType::int32, {1, 1, 2});
  EXPECT_NO_THROW(both_passes({.q = x, .k = x, .select = {first, 1, 2}}));
  Tensor missing = first;
  missing.data = nullptr;
  for (const Selection& select : {Selection{dense_view(lists, DType::int32, {2, 1, 2})},
                                  Selection{missing, 1, 2}, Selection{.key_block = 2}}) {
    EXPECT_THROW(both_passes({.q = x, .k = x, .select = select}), std::invalid_argument);
  }
}

}  // namespace
}  // namespace foveal::test
