// Every instruction set that this processor supports, against the float64 reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <iostream>
#include <limits>
#include <random>

#include "cpu/passes.h"
#include "reference.h"

namespace foveal::test {
namespace {

constexpr std::array kDTypes{DType::float16, DType::bfloat16, DType::float32, DType::float64};

/// Segment ids from (id, length) pairs.
std::vector<i64> runs(std::initializer_list<std::pair<i64, int>> pairs) {
  std::vector<i64> ids;
  for (const auto& [id, length] : pairs) ids.insert(ids.end(), length, id);
  return ids;
}

// A shape is {batch, q_rows, k_rows, heads, kv_heads, dim, dim_v}.
std::vector<Case> table() {
  const Visibility causal{.causal = true};
  return {
      {.name = "one token", .shape = {1, 1, 1, 1, 1, 1, 1}, .scale = 1, .sink = 0},
      {.name = "full", .shape = {2, 70, 300, 2, 2, 64, 64}},
      {.name = "causal", .shape = {1, 333, 333, 1, 1, 32, 32}, .visibility = causal},
      {.name = "widest heads", .shape = {1, 40, 150, 2, 1, 576, 512}, .scale = 0.04},
      {.name = "narrower values", .shape = {1, 50, 50, 1, 1, 192, 128}, .visibility = causal},
      {.name = "a group wider than a block", .shape = {1, 5, 9, 300, 1, 3, 5}, .sink = -150},
      {.name = "largest blocks",
       .shape = {1, 700, 700, 12, 4, 4, 4},
       .visibility = {.causal = true, .window_left = 150, .keep_first = 3}},
      {.name = "a sink per head, summed over the batch",
       .shape = {3, 45, 45, 6, 2, 16, 24},
       .sink = 2,
       .dlse = true},
      {.name = "a window shorter than a tile",
       .shape = {1, 300, 300, 2, 1, 8, 8},
       .visibility = {.window_left = 4, .window_right = 0},
       .sink = 0},
      {.name = "more kept keys than a tile",
       .shape = {1, 400, 400, 1, 1, 8, 8},
       .visibility = {.chunk = 50, .keep_first = 140}},
      {.name = "queries before the first key",
       .shape = {2, 200, 60, 2, 2, 8, 8},
       .visibility = causal,
       .sink = 1,
       .dlse = true},
      {.name = "queries past the last key",
       .shape = {1, 300, 60, 1, 1, 8, 8},
       .visibility = {.window_left = 9, .window_right = 9, .keep_first = 2, .align = Align::start}},
      {.name = "padding in and after a pack",
       .shape = {1, 16, 16, 2, 1, 8, 8},
       .queries = {.cu_seqlens = {0, 4, 12}, .seqlens = {3, 5}},
       .sink = 0,
       .dlse = true},
      {.name = "padded batch",
       .shape = {3, 40, 40, 2, 2, 8, 8},
       .queries = {.seqlens = {40, 0, 7}}},
      {.name = "empty documents",
       .shape = {1, 4, 10, 2, 2, 8, 8},
       .queries = {.cu_seqlens = {0, 1, 1, 2, 2, 4}},
       .keys = Side{.cu_seqlens = {0, 3, 3, 8, 10, 10}},
       .sink = 0},
      {.name = "ids pair within a batch row",
       .shape = {2, 50, 40, 2, 1, 8, 8},
       .queries = {.segment_ids = runs({{7, 20}, {0, 3}, {-2, 17}, {4, 10}, {4, 35}, {9, 15}})},
       .keys = Side{.segment_ids = runs({{0, 2}, {-2, 9}, {9, 9}, {7, 20}, {9, 6}, {4, 34}})},
       .visibility = causal},
      {.name = "no queries", .shape = {2, 0, 5, 2, 1, 8, 8}, .sink = 0},
      {.name = "no keys", .shape = {2, 5, 0, 2, 1, 8, 8}, .sink = 0},
      {.name = "no batch rows", .shape = {0, 5, 5, 2, 1, 8, 8}, .sink = 0},
      {.name = "no documents", .shape = {1, 5, 5, 2, 1, 8, 8}, .queries = {.cu_seqlens = {2}}},
      {.name = "many batch rows", .shape = {66000, 1, 2, 1, 1, 1, 1}, .sink = 0},
      {.name = "stride 0",
       .shape = {2, 33, 33, 2, 1, 9, 9},
       .dlse = true,
       .layout = Layout::broadcast},
      {.name = "softcap", .shape = {1, 70, 150, 2, 1, 16, 16}, .sink = 3, .softcap = 1.5},
      {.name = "a cap far above the scores", .shape = {1, 40, 40, 1, 1, 16, 16}, .softcap = 1e6},
      {.name = "alibi", .shape = {2, 70, 150, 3, 1, 8, 8}, .alibi = 0.25},
      {.name = "dropout", .shape = {2, 70, 150, 4, 2, 8, 8}, .dropout = {0.3, 7, nullptr, 1, 2}},
      {.name = "every score option",
       .shape = {1, 200, 300, 2, 1, 16, 16},
       .queries = {.cu_seqlens = {3, 50, 200}},
       .keys = Side{.cu_seqlens = {0, 20, 290}},
       .visibility = {.causal = true, .window_left = 140, .keep_first = 3},
       .sink = 1,
       .softcap = 2,
       .alibi = 0.1,
       .dropout = {0.5, 8, nullptr, 0, 0},
       .dlse = true},
      {.name = "raw max logit",
       .shape = {2, 70, 150, 4, 2, 16, 16},
       .visibility = {.causal = true, .window_left = 40},
       .sink = 9,
       .softcap = 0.5,
       .raw_max_logit = true,
       .alibi = 0.5},
      {.name = "peaked", .shape = {1, 200, 200, 1, 1, 16, 16}, .scale = 2.5, .sink = 20},
  };
}

Case random_case(unsigned seed) {
  std::mt19937 random(seed);
  const auto between = [&](i64 low, i64 high) {
    return static_cast<int>(low + static_cast<i64>(random() % (high - low + 1)));
  };
  const auto sometimes = [&] { return between(0, 2) == 0; };
  const int documents = between(1, 4);
  const auto pack = [&](int rows) {
    Side side;
    for (int i = 0; i <= documents; ++i) side.cu_seqlens.push_back(between(0, rows));
    std::sort(side.cu_seqlens.begin(), side.cu_seqlens.end());
    for (int i = 0; i < documents; ++i) {
      side.seqlens.push_back(
          std::max(side.cu_seqlens[i + 1] - side.cu_seqlens[i] - between(0, 3), 0LL));
    }
    return side;
  };

  const int kv_heads = between(1, 2);
  Case test{.name = "seed " + std::to_string(seed),
            .shape = {1, between(1, 300), between(1, 300), kv_heads * between(1, 3), kv_heads,
                      between(1, 40), between(1, 40)},
            .visibility = {.causal = sometimes(),
                           .window_left = sometimes() ? between(0, 150) : -1,
                           .window_right = sometimes() ? between(0, 150) : -1,
                           .keep_first = sometimes() ? between(0, 40) : 0,
                           .align = sometimes() ? Align::start : Align::end},
            .dlse = sometimes(),
            .layout = static_cast<Layout>(between(0, 2))};
  if (sometimes()) test.visibility.chunk = between(1, 150);
  if (sometimes()) test.sink = between(-2, 5);
  if (sometimes()) {
    test.shape.batch = between(1, 2);
  } else {
    test.queries = pack(test.shape.q_rows);
    test.keys = pack(test.shape.k_rows);
  }
  return test;
}

/// Runs a copy of `inputs` on each instruction set and gives it to `check`.
template <class Check>
void run_everywhere(const Case& test, const Tensors& inputs, const Check& check) {
  for (const cpu::InstructionSet* isa : cpu::supported_instruction_sets()) {
    SCOPED_TRACE(test.name + ", " + isa->name + ", dtype " +
                 std::to_string(static_cast<int>(inputs.q.dtype())));
    Tensors tensors = inputs;
    run_forward(*isa, test, tensors, 2);
    run_backward(*isa, test, tensors, 2);
    check(tensors);
  }
}

void expect_reference(const Case& test, const Tensors& inputs) {
  const Reference reference(test, inputs);
  run_everywhere(test, inputs, [&](const Tensors& results) {
    reference.expect_forward(results);
    reference.expect_backward(results);
  });
}

void fill(Array& array, double value) {
  array.for_each([&](Index index) { array.set(index, value); });
}

TEST(Cpu, ListsItsInstructionSets) {
  const auto sets = cpu::supported_instruction_sets();
  std::cout << "Instruction sets under test:";
  for (const cpu::InstructionSet* isa : sets) std::cout << ' ' << isa->name;
  std::cout << '\n';
  EXPECT_STREQ(sets.back()->name, "portable");
}

TEST(Cpu, Table) {
  for (const Case& test : table()) {
    for (const DType dtype : kDTypes) expect_reference(test, Tensors(test, dtype));
  }
}

TEST(Cpu, RandomCombinations) {
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    const Case test = random_case(seed);
    expect_reference(test, Tensors(test, kDTypes[seed % kDTypes.size()]));
  }
}

TEST(Cpu, EveryHeadSize) {
  for (int dim = 1; dim <= 256 && !HasFailure(); ++dim) {
    const Case test{.name = "dim " + std::to_string(dim),
                    .shape = {1, 7, 13, 1, 1, dim, 257 - dim}};
    for (const DType dtype : kDTypes) expect_reference(test, Tensors(test, dtype));
  }
}

TEST(Cpu, VeryNegativeScores) {
  const Case test{.shape = {1, 704, 704, 1, 1, 4, 4}, .scale = 1};
  Tensors inputs(test, DType::float32);
  for (int row = 0; row < 704; ++row) {
    inputs.q.set({.row = row}, 12);
    inputs.k.set({.row = row}, -10);
  }
  expect_reference(test, inputs);
}

TEST(Cpu, HugeScoresGiveTheValueBack) {
  const Case test{.shape = {1, 200, 200, 1, 1, 64, 64}, .visibility = {.causal = true}};
  Tensors inputs(test, DType::bfloat16);
  for (Array* array : {&inputs.q, &inputs.k, &inputs.v}) fill(*array, 133120);
  run_everywhere(test, inputs, [&](const Tensors& results) {
    EXPECT_TRUE(results.out.bytes() == inputs.v.bytes());
  });
}

TEST(Cpu, ASingleKeyGivesQueriesNoGradient) {
  const Case test{.shape = {3, 40, 1, 2, 1, 100, 100}};
  for (const DType dtype : kDTypes) {
    run_everywhere(test, Tensors(test, dtype), [](const Tensors& results) {
      results.dq.for_each([&](Index index) { ASSERT_EQ(results.dq.get(index), 0); });
    });
  }
}

TEST(Cpu, RealQueriesThatSeeNoKeyAddNothing) {
  const Case test{
      .shape = {1, 50, 30, 1, 1, 8, 8}, .visibility = {.causal = true}, .sink = 0, .dlse = true};
  Tensors inputs(test, DType::float32);
  for (Array* array : {&inputs.q, &inputs.dout, &inputs.dlse}) array->set({.row = 19}, NAN);
  expect_reference(test, inputs);
}

TEST(Cpu, ANanScoreShowsInItsOwnHead) {
  const Case test{.shape = {1, 200, 200, 2, 2, 8, 8}, .visibility = {.causal = true}};
  Tensors inputs(test, DType::float32);
  inputs.k.set({.row = 100, .head = 1}, NAN);
  run_everywhere(test, inputs, [](const Tensors& results) {
    EXPECT_TRUE(std::isfinite(results.max_logit.get({.head = 0})));
    EXPECT_TRUE(std::isnan(results.max_logit.get({.head = 1})));
    EXPECT_TRUE(std::isnan(results.out.get({.row = 100, .head = 1})));
  });
}

TEST(Cpu, BitsDoNotDependOnThreadsOrTiming) {
  const Visibility streaming{.causal = true, .window_left = 300, .keep_first = 4};
  for (const Visibility& visibility : {Visibility{}, streaming}) {
    const Case test{.shape = {1, 900, 900, 3, 1, 8, 8}, .visibility = visibility, .sink = 1};
    const cpu::InstructionSet& isa = *cpu::supported_instruction_sets().front();
    const Tensors inputs(test, DType::float32);
    const auto run = [&](int threads) {
      Tensors tensors = inputs;
      run_forward(isa, test, tensors, threads);
      run_backward(isa, test, tensors, threads);
      std::vector<std::vector<std::byte>> bits;
      for (const Array* result : tensors.results()) bits.push_back(result->bytes());
      return bits;
    };
    const auto expected = run(1);
    for (const int threads : {0, 2, 2, 3, 3, 7, 7, 16})
      EXPECT_TRUE(run(threads) == expected) << threads;
  }
}

TEST(Cpu, LeavesTheCallersSubnormalsAlone) {
  const Case test{.shape = {1, 4, 4, 1, 1, 4, 4}};
  run_everywhere(test, Tensors(test, DType::float32), [](const Tensors&) {
    const volatile float smallest = std::numeric_limits<float>::min();
    EXPECT_NE(std::bit_cast<std::uint32_t>(smallest / 2), 0);
  });
}

/// Every 16-bit value, and the floats at and around the midpoint to the next.
void expect_exact_conversions(const cpu::RowCodec<float>& codec, DType dtype) {
  constexpr int kCount = 1 << 16;
  std::vector<std::uint16_t> halves(kCount);
  for (int i = 0; i < kCount; ++i) halves[i] = static_cast<std::uint16_t>(i);
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };

  std::vector<float> loaded(kCount);
  codec.load(halves.data(), 1, kCount, 1, loaded.data());
  std::vector<float> floats{1e30F, -1e30F, 65520, std::numeric_limits<float>::max()};
  for (int i = 0; i < kCount; ++i) {
    ASSERT_TRUE(same(loaded[i], decode_half(halves[i], dtype))) << i;
    const auto middle =
        static_cast<float>((loaded[i] + decode_half(halves[(i + 1) % kCount], dtype)) / 2);
    floats.insert(floats.end(), {loaded[i], middle, std::nextafter(middle, -INFINITY),
                                 std::nextafter(middle, INFINITY)});
  }
  halves.resize(floats.size());
  codec.store(floats.data(), static_cast<int>(floats.size()), 1, halves.data(), 1);
  for (std::size_t i = 0; i < floats.size(); ++i) {
    ASSERT_TRUE(
        same(decode_half(halves[i], dtype), decode_half(encode_half(floats[i], dtype), dtype)))
        << floats[i];
  }
}

TEST(Cpu, HalvesConvertExactly) {
  for (const cpu::InstructionSet* isa : cpu::supported_instruction_sets()) {
    SCOPED_TRACE(isa->name);
    expect_exact_conversions(isa->float16, DType::float16);
    expect_exact_conversions(isa->bfloat16, DType::bfloat16);
  }
}

}  // namespace
}  // namespace foveal::test
