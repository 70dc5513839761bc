#include "gpu/launch/statistics.h"

#include <algorithm>
#include <bit>

#include "gpu/launch/rowwise.h"

namespace foveal::gpu {

// The statistics take only memory bandwidth, most of which three eighths of the SMs can use. So all
// SMs write those of the first quarter of the heads, and then the other five eighths start the pass
// on these heads while the late ones are written.
int late_heads(const Call& call, const Schedule& schedule) {
  constexpr int kEarlyShare = 4;
  constexpr i64 kFewestElements = 1 << 24;  // For fewer, the second launch costs more.
  const Shape& shape = call.shape;
  const Launch& keys = schedule.back();
  const bool keys_come_first = schedule.size() == 1 || schedule.front().stored_ds.given();
  const int draws = shape.heads / keys.heads_per_item;
  if (!keys_come_first || !keys.variant->starts_early || draws < kEarlyShare ||
      i64{shape.batch} * shape.q_rows * shape.heads * shape.dim_v < kFewestElements) {
    return 0;
  }
  return (draws - ceil_div(draws, kEarlyShare)) * keys.heads_per_item;
}

void launch_statistics(const Launcher& launcher, StatisticsParams params, int late_heads,
                       bool expected) {
  constexpr const char* kKernel = "foveal_write_statistics";
  const Shape& shape = params.shape;
  params.lanes_log2 = std::countr_zero(std::bit_ceil(std::clamp<u32>(shape.dim_v / 8, 4, 32)));
  const auto assign = [&](Interval heads, int block, int rows_log2) {
    params.heads = heads;
    params.block = block;
    params.rows_log2 = rows_log2;
    params.threads.count =
        i64{shape.batch} * params.groups_per_batch() * heads.size() * params.lanes();
  };
  assign({0, shape.heads - late_heads}, kRowwiseThreads, 2);
  launch_rowwise(launcher, kKernel, params, expected ? kFullGrid : 0, /*wants_l1=*/true);
  if (late_heads == 0) return;
  // With up to 16 rows in place of 4, a thread spends fewer instructions on each. Its loads then
  // take longer in all, which would slow a small call, and so only the late launch has them.
  assign({shape.heads - late_heads, shape.heads}, kMostStatisticsThreads,
         std::min(params.lanes_log2, 4));
  launcher.launch(kRowwise, kKernel,
                  {.blocks = launcher.gpu().sms * 3 / 8, .threads = params.block, .wants_l1 = true},
                  &params);
}

}  // namespace foveal::gpu
