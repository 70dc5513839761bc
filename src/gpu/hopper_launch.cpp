#include "gpu/hopper_launch.h"

#include "gpu/cuda.h"
#include "gpu/kernels/quantize.h"
#include "gpu/planner.h"
#include "gpu/variants.h"

namespace foveal::gpu {
namespace {

/// One side's extent, and the tiles in which a kernel copies it.
struct Boxes {
  int batch;
  int rows;
  int heads;
  int tile_rows;
  int fold_log2;
};

/// The copy engine takes elements of one byte in pairs.
hopper::TensorMap map_of(const View& view, const Boxes& boxes, int columns, int bytes = 2) {
  // An axis of length one may have any stride, but the driver wants a multiple of 16 bytes.
  const auto stride = [&](int length, i64 elements) {
    return static_cast<std::uint64_t>(length > 1 ? bytes * elements : 16);
  };
  const auto size = [](int length) { return static_cast<std::uint32_t>(length); };
  hopper::TensorMap map{};
  encode_tensor_map(
      &map, {view.data,
             {size(columns * bytes / 2), size(boxes.heads), size(boxes.rows), size(boxes.batch)},
             {stride(boxes.heads, view.head_stride), stride(boxes.rows, view.row_stride),
              stride(boxes.batch, view.batch_stride)},
             {hopper::kPanelColumns, size(1 << boxes.fold_log2),
              size(boxes.tile_rows >> boxes.fold_log2), 1}});
  return map;
}

/// Of Format::transposed, which the copy engine takes in elements of eight keys.
hopper::TensorMap transposed_map(const View& view, const Shape& shape,
                                 const hopper::Tiling& tiling) {
  const auto size = [](int length) { return static_cast<std::uint32_t>(length); };
  const auto stride = [](i64 bytes) { return static_cast<std::uint64_t>(bytes); };
  hopper::TensorMap map{};
  encode_tensor_map(
      &map, {view.data,
             {size(2 * shape.dim_v), size(ceil_div(shape.k_rows, kKeyGroup)), size(shape.kv_heads),
              size(shape.batch)},
             {stride(view.row_stride), stride(view.head_stride), stride(view.batch_stride)},
             {size(2 * tiling.dim_v), size(tiling.tile_rows / kKeyGroup), 1, 1},
             false});
  return map;
}

u64 piece_limit(const Bias& bias) {
  const BiasView& view = bias.view;
  if (view.key_stride != 1 || (view.batch_stride | view.head_stride | view.query_stride) < 0)
    return 0;
  const BiasShape& shape = bias.shape;
  const i64 elements =
      view.offset(shape.batch - 1, shape.heads - 1, shape.q_rows - 1, shape.k_rows);
  const u64 end = reinterpret_cast<std::uintptr_t>(view.data) + elements * (bias.float32 ? 4 : 2);
  return end % 16 == 0 ? ~u64{0} : end / 16 * 16;  // Only pieces that hold a value are ever read.
}

}  // namespace

void launch_hopper(const Stream& stream, const Call& call, const hopper::Tiling& tiling,
                   const PassParams& common, const View& out, const View& dout) {
  const Shape& shape = call.shape;
  const bool by_queries = tiling.queries_resident();
  const Boxes queries{shape.batch, shape.q_rows, shape.heads,
                      by_queries ? hopper::kWarpgroupRows : tiling.tile_rows, common.fold_log2};
  const Boxes keys{shape.batch, shape.k_rows, shape.kv_heads,
                   by_queries ? tiling.tile_rows : hopper::kWarpgroupRows, 0};
  hopper::Params params{};
  static_cast<PassParams&>(params) = common;
  params.q = map_of(call.q, queries, shape.dim, call.fp8.on ? 1 : 2);
  params.k = map_of(call.k, keys, shape.dim, call.fp8.on ? 1 : 2);
  params.v = options_of(call).fp8_values(tiling) ? transposed_map(call.v, shape, tiling)
                                                 : map_of(call.v, keys, shape.dim_v);
  if (tiling.pass != Pass::forward) params.dout = map_of(dout, queries, shape.dim_v);
  if (tiling.writes_statistics()) params.out = map_of(out, queries, shape.dim_v);

  params.bias_piece_limit = piece_limit(call.bias);
  stream.launch(hopper_kernel(stream, call.dtype, tiling, options_of(call)),
                {usable_multiprocessors(stream, call), tiling.threads(), hopper::kSharedBytes},
                &params);
}

}  // namespace foveal::gpu
