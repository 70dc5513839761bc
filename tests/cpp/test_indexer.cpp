// foveal/indexer.h on a case that is small enough to work out by hand.
#include <gtest/gtest.h>

#include <cmath>
#include <stdexcept>
#include <vector>

#include "array.h"
#include "foveal/indexer.h"

namespace foveal::test {
namespace {

template <class T>
Tensor viewed(std::vector<T>& values, const std::vector<i64>& shape) {
  return dense_view(values, std::is_same_v<T, int> ? DType::int32 : DType::float32, shape);
}

TEST(Indexer, ChoosesDifferentiatesAndWeighs) {
  // One query of two heads of size 1. Its document starts at key 1, and its range overshoots.
  std::vector<float> q{1, -1};
  std::vector<float> weights{1, 3};
  std::vector<float> k{100, 2, 1, -1};
  std::vector<int> ranges{1, 1000};
  const Indexer indexer{.q = viewed(q, {1, 2, 1}),
                        .k = viewed(k, {4, 1, 1}),
                        .ranges = viewed(ranges, {1, 2}),
                        .weights = viewed(weights, {1, 2})};
  EXPECT_EQ(top_keys_workspace_bytes(indexer, 2) + top_keys_backward_workspace_bytes(indexer, 2),
            0);

  std::vector<int> indices(2);
  std::vector<float> scores(2);
  const TopKeys top{viewed(indices, {1, 1, 2}), viewed(scores, {1, 1, 2})};
  top_keys(indexer, top, {});
  EXPECT_EQ(indices, (std::vector{0, 2}));
  EXPECT_EQ(scores, (std::vector<float>{2, 3}));
  EXPECT_THROW(top_keys(indexer, {top.scores, top.scores}, {}), std::invalid_argument);

  std::vector<float> dscores{1, 10};
  std::vector<float> dq(2);
  std::vector<float> dk(4, 7);
  std::vector<float> dweights(2);
  top_keys_backward(indexer, top.indices,
                    {viewed(dscores, {1, 1, 2}), viewed(dq, {1, 2, 1}), viewed(dk, {4, 1, 1}),
                     viewed(dweights, {1, 2})},
                    {});
  EXPECT_EQ(dq, (std::vector<float>{2, -30}));
  EXPECT_EQ(dk, (std::vector<float>{0, 1, 0, -30}));
  EXPECT_EQ(dweights, (std::vector<float>{2, 10}));

  std::vector<float> lse{2, 1};
  selected_weights({indexer.q, indexer.k, indexer.ranges, viewed(lse, {1, 2}), {top.indices}},
                   top.scores, {});
  for (const float sum : scores) EXPECT_FLOAT_EQ(sum, 1 + std::exp(-3.0F));
}

}  // namespace
}  // namespace foveal::test
