// The planning kernels that only a call with a UserMask runs.
#include "gpu/mask/tile_lists.cuh"
#include "gpu/plan/rows.cuh"

namespace foveal::gpu {
namespace {

FOVEAL_DEVICE bool shows(const UserMask& mask, const Shape& shape, int batch, int head, int query,
                         int key) {
  if (mask.has_booleans) {
    const auto* booleans = static_cast<const unsigned char*>(mask.booleans.data);
    return booleans[mask.booleans.offset(batch, head, query, key)] != 0;
  }
  bool seen = mask.query.count == 0;
  for (int n = 0; n < mask.query.count; ++n) {
    seen |= holds(mask.query.at(batch, query, n, shape.k_rows), key);
  }
  return seen && (mask.key.count == 0 || holds(mask.key.at(batch, key, 0, shape.q_rows), query));
}

/// Estimates from a few keys how many the thread's query sees. The threads' queries lie evenly.
FOVEAL_DEVICE float sampled_keys(const MaskParams& params) {
  constexpr int kSamples = 8;
  const Shape& shape = params.shape;
  const i64 flat_row = i64{shape.batch} * shape.q_rows * thread_index() / kPlanThreads;
  const int batch = static_cast<int>(flat_row / shape.q_rows);
  const int query = static_cast<int>(flat_row % shape.q_rows);
  const RowDocument document = document_of(params.queries, params.keys, batch, query);
  if (!document.found) return 0;
  const Interval keys = params.mask.keys_seen_by(query, document.own, document.partner).band;
  if (keys.empty()) return 0;
  int seen = 0;
  FOVEAL_UNROLL
  for (u32 i = 0; i < kSamples; ++i) {
    const u32 fraction = (threadIdx.x * kSamples + i) * 0x9e3779b9U;  // The golden ratio's.
    const int key = keys.begin + static_cast<int>(u64{fraction} * keys.size() >> 32);
    seen += shows(params.given, shape, batch, thread_index() % shape.heads, query, key) ? 1 : 0;
  }
  return static_cast<float>(seen) / kSamples * static_cast<float>(keys.size());
}

}  // namespace

/// One block, between the two planning kernels. It overrules their choice of the backward's passes.
extern "C" __global__ __launch_bounds__(kPlanThreads) void foveal_choose_for_mask(
    const __grid_constant__ MaskParams params) {
  wait_for_earlier_kernels();
  if (*params.faulty != 0) return;
  int mean = 0;
  block_scan(static_cast<int>(sampled_keys(params) / kPlanThreads + 0.5F), mean);
  if (threadIdx.x == 0) *params.fuses = mean > params.fusion_break_even ? 1 : 0;
}

extern "C" __global__ __launch_bounds__(kMaskThreads) void foveal_lower_mask(
    const __grid_constant__ MaskParams params) {
  wait_for_earlier_kernels();
  lower_spans(params, true);
  lower_spans(params, false);
  pack_booleans(params);
}

extern "C" __global__ __launch_bounds__(kMaskThreads, kListingBlocks) void foveal_list_tiles(
    const __grid_constant__ MaskParams params) {
  wait_for_earlier_kernels();
  list_tiles(params);
}

/// A block for each work list orders its items again, now by the lengths of their tile lists.
extern "C" __global__ __launch_bounds__(kPlanThreads) void foveal_order_listed(
    const __grid_constant__ MaskParams params) {
  wait_for_earlier_kernels();
  const WorkList& work = params.lists[blockIdx.x];
  const ListsOfItem lists(params, work);
  order_items(work, static_cast<int>(work.queue->items), [&](int index) {
    Item item = work.in_storage_order[index];
    i64 tiles = 0;
    for (int n = 0; n < lists.count; ++n) {
      tiles += list_of(work, params.shape, item, n * lists.heads)[TileLists::kTiles];
    }
    item.tiles = static_cast<int>(tiles / lists.count);
    return item;
  });
}

}  // namespace foveal::gpu
