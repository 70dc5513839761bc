#include <gtest/gtest.h>

#include <array>
#include <stdexcept>

#include "core/boundaries.h"
#include "cpu/passes.h"
#include "harness.h"

namespace foveal::test {
namespace {

TEST(Boundaries, ReadsStridedArraysOfEitherWidth) {
  const std::array<int, 5> offsets{2, -1, 6, -1, 9};
  const std::array<i64, 2> lengths{4, 1};
  const Boundaries packed{.cu_seqlens = {offsets.data(), 0, 2, false, true},
                          .seqlens = {lengths.data(), 0, 1, true, true},
                          .rows = 10,
                          .slots = 2};
  const Boundaries batched{.seqlens = packed.seqlens, .rows = 10, .slots = 2};
  const auto fields = [](const Slot& slot) {
    return std::array{slot.batch, slot.rows.begin, slot.rows.end};
  };
  EXPECT_EQ(fields(packed.slot(0)), (std::array{0, 2, 6}));
  EXPECT_EQ(fields(packed.slot(1)), (std::array{0, 6, 7}));
  EXPECT_EQ(fields(batched.slot(1)), (std::array{1, 0, 1}));
}

struct BadSide {
  Side bad;
  Side good;
  Fault fault;
  i64 culprit;
};

void expect_rejected(const Case& test, const std::string& message) {
  const Tensors before(test, DType::float32);
  for (const auto run : {run_forward, run_backward}) {
    Tensors tensors = before;
    try {
      run(cpu::portable::kInstructionSet, test, tensors, 2);
      ADD_FAILURE() << "expected: " << message;
    } catch (const std::invalid_argument& error) {
      EXPECT_EQ(error.what(), message);
    }
    for (std::size_t i = 0; i < before.results().size(); ++i) {
      EXPECT_TRUE(tensors.results()[i]->bytes() == before.results()[i]->bytes()) << message;
    }
  }
}

TEST(Boundaries, FaultsThrowBeforeAnyResultIsWritten) {
  constexpr i64 kWrapsToTwo = (1LL << 32) + 2;
  const Side pack{.cu_seqlens = {0, 3, 6}};
  const Side ids{.segment_ids = {1, 1, 2, 2, 3, 3}};
  const std::vector<BadSide> table{
      {{.cu_seqlens = {-1, 3, 6}}, pack, Fault::offset_range, -1},
      {{.cu_seqlens = {0, 3, 7}}, pack, Fault::offset_range, 7},
      {{.cu_seqlens = {0, kWrapsToTwo, 6}}, pack, Fault::offset_range, kWrapsToTwo},
      {{.cu_seqlens = {0, 4, 2}}, pack, Fault::offset_order, 2},
      {{.cu_seqlens = {0, 3, 6}, .seqlens = {4, 1}}, pack, Fault::length_range, 4},
      {{.cu_seqlens = {0, 3, 6}, .seqlens = {1, -2}}, pack, Fault::length_range, -2},
      {{.seqlens = {7}}, {}, Fault::length_range, 7},
      {{.segment_ids = {1, 5, 5, 2, 5, 0}}, ids, Fault::repeated_id, 5},
      {{.segment_ids = {-4, 0, -4, 1, 1, 1}}, ids, Fault::repeated_id, -4},
  };
  const Shape shape{1, 6, 6, 2, 1, 4, 4};
  for (const auto& [bad, good, fault, culprit] : table) {
    const std::string start = describe(fault) + (": got " + std::to_string(culprit));
    expect_rejected({.shape = shape, .queries = bad, .keys = good}, start + " for the queries");
    expect_rejected({.shape = shape, .queries = good, .keys = bad}, start + " for the keys");
  }
}

}  // namespace
}  // namespace foveal::test
