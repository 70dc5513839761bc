// Spans and booleans: on every instruction set, and through the public API.
#include <gtest/gtest.h>

#include <array>
#include <limits>
#include <random>
#include <stdexcept>

#include "cpu/passes.h"
#include "reference.h"

namespace foveal::test {
namespace {

Case masked_case(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Case test{.name = "seed " + std::to_string(seed),
            .shape = {1 + below(2), 1 + below(200), 1 + below(400), 2 * (1 + below(3)), 2, 5, 3},
            .visibility = {.causal = below(3) == 0},
            .sink = 1,
            .dlse = true};
  if (below(4) == 0) test.visibility = {.window_left = 90, .keep_first = 9};

  // Values repeat, in some cases for so long that whole tiles are hidden or shown.
  const int stay = std::array{1, 9, 150}[below(3)];
  const auto spans = [&](int rows, int per_row, int limit) {
    using Limits = std::numeric_limits<i64>;
    constexpr std::array kFar{Limits::min(), -(1LL << 32), (1LL << 32) + 1, Limits::max()};
    std::vector<i64> ends;
    for (int i = 0; i < test.shape.batch * rows * per_row; ++i) {
      if (i >= per_row && below(stay) > 0) {
        ends.push_back(ends[i - per_row]);
      } else {
        ends.push_back(below(9) == 0 ? kFar[below(4)] : below(limit) + (i % 2 * 2 - 1) * limit / 4);
      }
    }
    return ends;
  };
  const Shape& shape = test.shape;
  const unsigned form = seed % 4;
  if (form % 2 == 1) test.query_spans = spans(shape.q_rows, 2 + 2 * below(2), shape.k_rows);
  if (form >= 2) test.key_spans = spans(shape.k_rows, 2, shape.q_rows);
  std::uint8_t byte = 0;
  for (int i = 0; form == 0 && i < shape.heads * shape.q_rows * shape.k_rows; ++i) {
    if (below(stay * stay) == 0) byte = below(2) << below(8);  // Any bit means true.
    test.booleans.push_back(byte);
  }
  return test;
}

TEST(UserMask, RandomMasks) {
  for (unsigned seed = 0; seed < 32 && !HasFailure(); ++seed) {
    const Case test = masked_case(seed);
    const Tensors inputs(test, seed % 3 == 0 ? DType::float64 : DType::float32);
    const Reference reference(test, inputs);
    for (const cpu::InstructionSet* isa : cpu::supported_instruction_sets()) {
      SCOPED_TRACE(test.name + ", " + isa->name);
      Tensors tensors = inputs;
      run_forward(*isa, test, tensors, 2);
      run_backward(*isa, test, tensors, 2);
      reference.expect_forward(tensors);
      reference.expect_backward(tensors);
    }
  }
}

TEST(UserMask, BitsDoNotDependOnThreads) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const Case test = masked_case(seed);
    const cpu::InstructionSet& isa = *cpu::supported_instruction_sets().front();
    Tensors alone(test, DType::float32);
    Tensors together = alone;
    for (const auto& [tensors, threads] : {std::pair{&alone, 1}, {&together, 5}}) {
      run_forward(isa, test, *tensors, threads);
      run_backward(isa, test, *tensors, threads);
    }
    EXPECT_TRUE(alone.dk.bytes() == together.dk.bytes() && alone.dv.bytes() == together.dv.bytes());
  }
}

/// Two queries of zeros, each of which averages the values that it sees.
std::array<float, 2> averages(const Mask& mask) {
  std::array<float, 2> q{}, out{}, lse{};
  std::array<float, 3> v{1, 10, 100};
  const auto rows = [](auto& values, int rank) {
    return Tensor{values.data(), DType::float32, {}, rank, {std::ssize(values), 1, 1}, {1, 1, 1}};
  };
  forward({.q = rows(q, 3), .k = rows(v, 3), .v = rows(v, 3), .mask = mask},
          {.out = rows(out, 3), .lse = rows(lse, 2)}, {});
  return out;
}

TEST(UserMask, ThroughThePublicApi) {
  std::array<int, 4> of_queries{0, 2, 1, 9};
  std::array<i64, 6> of_keys{0, 1, 0, 1, 0, 2};
  std::array<bool, 3> flags{true, false, true};
  const Tensor query{of_queries.data(), DType::int32, {}, 3, {2, 1, 2}, {2, 2, 1}};
  const Tensor key{of_keys.data(), DType::int64, {}, 2, {3, 2}, {2, 1}};
  const Tensor booleans{flags.data(), DType::boolean, {}, 1, {3}, {1}};
  EXPECT_EQ(averages({.query_spans = query}), (std::array{5.5F, 55.F}));
  EXPECT_EQ(averages({.query_spans = query, .key_spans = key}), (std::array{5.5F, 100.F}));
  EXPECT_EQ(averages({.booleans = booleans}), (std::array{50.5F, 50.5F}));

  Tensor missing = key;
  missing.data = nullptr;
  for (const Mask& mask : {Mask{.key_spans = key, .booleans = booleans}, Mask{.query_spans = key},
                           Mask{.booleans = key}, Mask{.key_spans = missing}}) {
    EXPECT_THROW(averages(mask), std::invalid_argument);
  }
}

}  // namespace
}  // namespace foveal::test
