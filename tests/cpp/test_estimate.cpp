#include <gtest/gtest.h>

#include "gpu/launch/statistics.h"
#include "gpu/schedule/dense.h"
#include "gpu/shapes/estimate.h"
#include "schedules.h"

namespace foveal::gpu {
namespace {

std::string forward_of(const Call& call) {
  return query_launch(Pass::forward, call, on_hopper()).variant->program.name;
}

int key_heads_of(const Call& call) { return schedules_of(call).back().back().heads_per_item; }

TEST(Estimate, TheForwardTakesTheTilingThatWastesLeast) {
  EXPECT_EQ(forward_of(batch_of(2, 8192, 32, 8, 128)), "forward-128x128-bf16-tall");
  EXPECT_EQ(forward_of(batch_of({2, 3072, 3073, 16, 16, 128, 128})), "forward-128x128-bf16-tall");
  EXPECT_EQ(forward_of(batch_of(4, 512, 16, 16, 128, false)), "forward-128x128-bf16");
  EXPECT_EQ(forward_of(batch_of(64, 110, 12, 12, 64, false)), "forward-64x64-bf16-short");
  Call window = batch_of(2, 8192, 64, 8, 64);
  window.mask.left = 127;
  EXPECT_EQ(forward_of(window), "forward-64x64-bf16-strips");
  window.mask.keep_first = 1;
  EXPECT_EQ(forward_of(window), "forward-64x64-bf16-narrow");
}

TEST(Estimate, FourWarpgroupsNeverGetKeptKeys) {
  Call call = batch_of(2, 8192, 32, 8, 64);
  EXPECT_EQ(forward_of(call), "forward-64x64-bf16-tall");
  call.mask.keep_first = 4;
  EXPECT_EQ(forward_of(call), "forward-64x64-bf16");
}

TEST(Estimate, AnInvariantForwardDoesNotFollowItsShapes) {
  for (const int dim : {32, 64, 128}) {
    for (const i64 left : {i64{100}, i64{1000}, MaskRule::kUnbounded}) {
      const auto chosen = [&](Call call) {
        call.invariant = true;
        call.mask.left = left;
        return forward_of(call);
      };
      for (const int group : {1, 8}) {  // Calls with the same bits have the same group.
        const std::string first = chosen(batch_of(1, 1, group, 1, dim));
        EXPECT_EQ(chosen(batch_of(64, 110, 12 * group, 12, dim)), first);
        EXPECT_EQ(chosen(batch_of(2, 8192, 4 * group, 4, dim)), first);
      }
    }
  }
}

/// The shapes of tests/gpu/test_late_statistics.py, which cannot see whether any heads were late.
TEST(Estimate, LargeCallsWriteMostStatisticsBesideThePassOverTheKeys) {
  for (const Shape& shape :
       {Shape{8, 2304, 2304, 32, 16, 64, 64}, Shape{7, 2305, 2305, 9, 9, 128, 128},
        Shape{8, 2304, 2304, 16, 16, 192, 128}, Shape{8, 2304, 2304, 16, 16, 256, 256},
        Shape{8, 2304, 2304, 8, 8, 512, 512}}) {
    Call call = batch_of(shape);
    call.queries.seqlens.given = call.keys.seqlens.given = true;
    const Schedule schedule = schedules_of(call).back();
    const int late = late_heads(call, schedule);
    EXPECT_GE(2 * late, shape.heads) << shape.dim;
    EXPECT_LT(late, shape.heads) << shape.dim;
    EXPECT_EQ(late % schedule.back().heads_per_item, 0) << shape.dim;
  }
  const Call small = batch_of(1, 4096, 8, 8, 128);
  EXPECT_EQ(late_heads(small, schedules_of(small).back()), 0);
}

/// The first is the case `dense-streaks` of tests/harness/tables/schedules.py.
TEST(Estimate, ATailThatWouldMissL2IsDrawnInStreaks) {
  const auto streak_of = [](const Call& call) {
    WorkList list = schedules_of(call).back().back().work_list(call);
    list.blocks = kSms;
    return dense_work(call, list, 1).streak;
  };
  EXPECT_EQ(streak_of(batch_of(3, 4300, 16, 4, 128)), 4);
  EXPECT_EQ(streak_of(batch_of(3, 4300, 16, 4, 128, false)), 1);
  EXPECT_EQ(streak_of(batch_of(8, 2048, 16, 16, 128)), 1);
}

TEST(Estimate, GroupsAreSplitOnlyToFillTheGpu) {
  EXPECT_EQ(key_heads_of(batch_of(128, 256, 4, 1, 128)), 4);
  EXPECT_EQ(key_heads_of(batch_of(1, 4096, 8, 1, 128)), 1);
}

}  // namespace
}  // namespace foveal::gpu
