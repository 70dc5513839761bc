// The Hopper kernels, with TMA and wgmma. docs/kernels.md describes them.
#include "gpu/hopper/family.h"

#include <algorithm>
#include <bit>

#include "gpu/hopper/sliding/tilings.h"
#include "gpu/hopper/tilings.h"
#include "gpu/runtime/cuda.h"
#include "gpu/schedule/schedule.h"
#include "gpu/shapes/estimate.h"

namespace foveal::gpu::hopper {
namespace {

constexpr Target kTarget{Vendor::nvidia, 90, true};

/// One side's extent, and the tiles in which a kernel copies it.
struct Boxes {
  int batch;
  int rows;
  int heads;
  int tile_rows;
  int fold_log2;
};

/// TMA takes elements of one byte in pairs.
TensorMap map_of(const View& view, const Boxes& boxes, int columns, int bytes = 2) {
  // An axis of length one may have any stride, but the driver wants a multiple of 16 bytes.
  const auto stride = [&](int length, i64 elements) {
    return static_cast<std::uint64_t>(length > 1 ? bytes * elements : 16);
  };
  const auto size = [](int length) { return static_cast<std::uint32_t>(length); };
  TensorMap map{};
  encode_tensor_map(
      &map,
      {view.data,
       {size(columns * bytes / 2), size(boxes.heads), size(boxes.rows), size(boxes.batch)},
       {stride(boxes.heads, view.head_stride), stride(boxes.rows, view.row_stride),
        stride(boxes.batch, view.batch_stride)},
       {kPanelColumns, size(1 << boxes.fold_log2), size(boxes.tile_rows >> boxes.fold_log2), 1}});
  return map;
}

/// Of Format::transposed, which TMA takes in elements of eight keys.
TensorMap transposed_map(const View& view, const Shape& shape, const Variant& variant) {
  const auto size = [](int length) { return static_cast<std::uint32_t>(length); };
  const auto stride = [](i64 bytes) { return static_cast<std::uint64_t>(bytes); };
  TensorMap map{};
  encode_tensor_map(
      &map, {view.data,
             {size(2 * shape.dim_v), size(ceil_div(shape.k_rows, kKeyGroup)), size(shape.kv_heads),
              size(shape.batch)},
             {stride(view.row_stride), stride(view.head_stride), stride(view.batch_stride)},
             {size(2 * variant.dim_v), size(variant.tile_rows / kKeyGroup), 1, 1},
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

const char* folder_of(const Tiling& tiling) {
  if (tiling.reads_weights()) return "gpu/hopper/bundled/";
  if (tiling.slides() || tiling.takes_strips()) return "gpu/hopper/sliding/";
  return tiling.is_split() ? "gpu/hopper/split/" : "gpu/hopper/passes/";
}

/// Stored dS costs the same traffic at every head size, and saves more where scores are dearer.
StoredBreakEven break_even_of_stored_ds(const Tiling& tiling, Options options) {
  if (options.bias || tiling.dim_v > 128) return {64};
  if (options.any() || tiling.dim > 128) return {192};
  return {.queries = 192, .slim = true};
}

class HopperVariant final : public Variant {
 public:
  HopperVariant(const Alternative& form, Options given, DType dtype)
      : threads_(form.tiling.threads()),
        shared_bytes_(form.tiling.shared_bytes()),
        split_(form.tiling.split),
        costs_(form.costs),
        masks_kept_keys_(form.tiling.masks_kept_keys()),
        takes_strips_(form.tiling.takes_strips()) {
    const Tiling& t = form.tiling;
    // Stored dS already has every option applied, so one kernel for dq serves them all.
    options = t.pass == Pass::stored_dq ? Options{} : given;
    options.fp8 = options.fp8 && !t.is_split();  // Those multiply the quantised values in 16 bits.
    // Where keys are resident, only global rows set a ring step's code apart.
    if (!t.queries_resident()) options.ring = options.maps_rows();
    reads_weights = t.reads_weights();
    const Sliding& s = t.sliding;
    describe(t, kTarget, dtype, folder_of(t),
             {static_cast<int>(t.pass),
              t.dim,
              t.dim_v,
              t.warpgroups,
              t.tile_rows,
              t.score_stages,
              t.value_stages,
              t.resident_stages,
              int{t.score_operand_in_registers},
              int{t.value_operand_in_registers},
              t.early_groups,
              static_cast<int>(t.ping_pong),
              split_.blocks,
              split_.held_columns,
              int{split_.lags},
              int{split_.values_in_keys},
              s.scorers,
              s.slots,
              s.scored_keys,
              s.dq_columns,
              s.out_stages});
    if (split_.values_in_keys) program.name += "-latent";
    program.name += form.suffix;
    writes_statistics = t.writes_statistics();
    stages_keys_ = t.stages_keys();
    starts_early = t.starts_early(given);
    keeps_up_dq = t.pass == Pass::dq_dk_dv;
    sums_bias = t.sums_bias(options);
    dq_columns = t.launch_columns();
    // A bias, a slope, a scale or a stream of query words serves a whole tile, of one head.
    folds_heads = !options.reads_rows() && !options.decoded;
    // A thread has one slope, stream of query words and scale for both of its rows.
    if (t.is_split() && t.queries_resident() && folds_heads) most_fold_log2 = 6;
    computes_items = given.may_be_dense() && !t.slides();
    blocks_per_sm = t.blocks_per_sm();
    slabs_per_sm = t.warpgroups;
    stored_break_even = break_even_of_stored_ds(t, given);
    dq_layout.panel_columns = t.dq_columns();
    dq_layout.columns = ceil_div(dim, t.dq_columns()) * t.dq_columns();
    if (options.fp8) formats = {Format::codes, Format::codes, Format::rounded};
    if (options.fp8_values(t)) formats[2] = Format::transposed;
  }

  [[nodiscard]] bool suits(const Call& call) const override {
    if (options.select && (call.invariant || call.mask.keep_first > 0 || call.fp8.on)) return false;
    if (call.mask.keep_first > 0 && queries_resident(pass) && !masks_kept_keys_) return false;
    if (pass == Pass::sliding) return slides(call);
    if (takes_strips_) return takes_strips(call);
    if (split_.values_in_keys) return call.values_in_keys;
    if (!options.select || blocks_per_sm == 1) return true;
    if (!queries_resident(pass)) return call.selection.key_block() == block_rows;
    const KeySelection& given = call.selection;
    const int group = call.shape.group();
    if (given.query_block() == block_rows) return group % 2 == 1;
    // Half the tokens name fewer keys, but each tile serves half the rows. L2 then limits the
    // forward.
    return pass == Pass::dq && given.key_block() >= 16 &&
           std::min(group, block_rows) * given.query_block() <= block_rows;
  }

  /// An invariant call's tiles may follow from its mask, but not from its shapes.
  [[nodiscard]] double time(const Call& call) const override {
    if (pass != Pass::forward || options.select || takes_strips_) return 0;
    const double each_row =
        call.invariant ? estimate_per_token(call.mask, Launch{this}.work_list(call), costs_)
                       : estimate(call, query_launch(call, this).work_list(call), costs_);
    return each_row * block_rows;
  }

  /// The smaller the head, the more the second pass's exponentials cost beside its GEMMs. Score
  /// options add to those.
  [[nodiscard]] int fusion_break_even(const Call& call) const override {
    const bool causal = call.mask.causal;
    const bool grouped = call.shape.group() > 2;
    if (dim <= 64) return (options.any() ? 7 : 10) * dim;
    // This is compared with a padded row's whole length, of which about three quarters are real.
    if (causal && grouped && is_mostly_tail(call)) return call.keys.seqlens.given ? 4096 : 3072;
    if (options.any() && !(causal && grouped)) return causal ? 1280 : 768;
    if (dim <= 96) return causal ? 2048 : 1024;
    return (causal || grouped ? 2048 : 1408) * dq_layout.columns / dim;
  }

  void launch(const Launcher& launcher, const Call& call, const PassParams& common,
              const SelectPlan& select, const View& out, const View& dout) const override {
    const Shape& shape = call.shape;
    const bool by_queries = queries_resident(pass);
    Params params{};
    static_cast<PassParams&>(params) = common;
    params.q_rows = call.q;
    params.k_rows = call.k;
    params.v_rows = call.v;
    params.dout_rows = dout;
    if (pass == Pass::sliding || takes_strips_) {
      params.keys_behind = static_cast<int>(keys_behind(call.mask));
      params.keys_ahead = static_cast<int>(keys_ahead(call.mask));
      params.strips_ahead = static_cast<int>(strips_ahead(call.mask));
    }
    params.causal = call.mask.causal;
    params.align_end = call.mask.align_end;
    if (options.select) describe_gathers(params, call, select);
    const int box_rows =
        options.select && params.box_log2 != kNoBoxes ? 1 << params.box_log2 : tile_rows;
    const Boxes queries{shape.batch, shape.q_rows, shape.heads,
                        by_queries ? kWarpgroupRows : box_rows,
                        pass == Pass::sliding ? kMaxFoldLog2 : params.fold_log2};
    const Boxes keys{shape.batch, shape.k_rows, shape.kv_heads,
                     by_queries ? box_rows : kWarpgroupRows, 0};
    params.q = map_of(call.q, queries, shape.dim, options.fp8 ? 1 : 2);
    params.k = map_of(call.k, keys, shape.dim, options.fp8 ? 1 : 2);
    params.v = formats[2] == Format::transposed ? transposed_map(call.v, shape, *this)
                                                : map_of(call.v, keys, shape.dim_v);
    if (pass != Pass::forward) params.dout = map_of(dout, queries, shape.dim_v);
    if (writes_statistics) params.out = map_of(out, queries, shape.dim_v);
    if (takes_strips_) {
      const Boxes tokens{shape.batch, shape.q_rows, shape.heads, kTileHeads, params.fold_log2};
      params.out = map_of(common.result, tokens, shape.dim_v);
    }
    if (stages_keys_ && !common.add_key_gradients) {
      const Boxes warps{shape.batch, shape.k_rows, shape.kv_heads, 16, 0};
      params.dk_map = map_of(common.dk, warps, shape.dim);
      params.dv_map = map_of(common.dv, warps, shape.dim_v);
    }
    params.bias_piece_limit = piece_limit(call.bias);
    params.resident = by_queries ? call.q : call.k;
    const int blocks = launcher.usable_sms() & (split_.blocks == 2 ? ~1 : ~0);
    launcher.launch(program, takes_strips_ ? "foveal_sliding_forward" : kernel(),
                    {i64{blocks} * blocks_per_sm, threads_, shared_bytes_}, &params);
  }

 private:
  /// Whether whole GQA groups make a few rounds of items. Then most are in the queue's tail, where
  /// they add to distant rows of dq, and miss L2. With fewer, the groups are split.
  [[nodiscard]] bool is_mostly_tail(const Call& call) const {
    const Shape& shape = call.shape;
    if (call.keys.segment_ids.given || call.user_mask.given()) return false;
    const i64 items = i64{shape.batch} * ceil_div(shape.k_rows, block_rows) * shape.kv_heads;
    return call.mask.reach() >= shape.k_rows && items >= kSms && items < 6 * kSms;
  }

  /// A full list has two parts for each draw, so that few draws are in vain.
  [[nodiscard]] int draws_log2(const Call& call) const {
    constexpr i64 kMost = 16;
    const Boundaries& keys = call.keys;
    i64 listed = std::min(i64{call.selection.count} * call.selection.key_block(), i64{keys.rows});
    if (!keys.segment_ids.given && keys.slots > 0)
      listed = std::min(listed, i64{call.shape.batch} * keys.rows / keys.slots);
    const i64 draws = std::clamp<i64>(listed / block_rows / 2, 1, kMost);
    return std::countr_zero(std::bit_floor(static_cast<u32>(draws)));
  }

  void describe_weights(Params& params, const Call& call, const Bundles& bundles) const {
    const double unit = bundles.given() ? std::clamp(call.scale, 0x1p-10, 1.0) : call.scale;
    params.bundles = bundles;
    params.weight_factors = {static_cast<float>(1 / unit), static_cast<float>(call.scale / unit),
                             static_cast<float>(unit)};
    if (!bundles.given() || reads_weights) return;
    const auto slots = static_cast<int>(bundles.stride * Bundles::kItems * bundles.slots);
    params.weights = map_of({bundles.weights, 0, i64{2} * kWarpgroupRows, kWarpgroupRows},
                            {1, slots, 2, tile_rows, 0}, kWarpgroupRows);
  }

  void describe_gathers(Params& params, const Call& call, const SelectPlan& select) const {
    constexpr int kLeastBoxLog2 = 3;
    params.gathers = *select.gathers_of(params.work);
    params.groups = call.selection.groups;
    params.draws_log2 = draws_log2(call);
    describe_weights(params, call, select.bundles);
    if (reads_weights) {  // It copies the dq pass's items.
      params.box_log2 = std::countr_zero(static_cast<unsigned>(kWarpgroupRows));
      params.fold_log2 = params.box_log2 - params.gathers.member_shift;
      return;
    }
    // A box divides both a tile and a block. The queries of an item that scatters are consecutive.
    int box_log2 = std::countr_zero(static_cast<unsigned>(tile_rows));
    if (queries_resident(pass)) {
      box_log2 = std::min(box_log2, params.gathers.block_shift);
    } else if (!params.work.of_queries) {
      box_log2 = std::min(box_log2, params.gathers.block_shift + params.fold_log2);
    }
    params.box_log2 = box_log2 >= kLeastBoxLog2 ? box_log2 : kNoBoxes;
  }

  int threads_;
  int shared_bytes_;
  Split split_;
  bool stages_keys_ = false;
  Costs costs_;
  bool masks_kept_keys_;
  bool takes_strips_;
};

Variants variants(const Target&, Options options, DType dtype) {
  Variants all;
  std::vector<Alternative> forms = alternatives_for(options);
  for (const Alternative& form : strip_forwards(options)) forms.push_back(form);
  for (const Tiling& tiling : tilings_for(options)) forms.push_back({tiling, "", kOrdinaryCosts});
  for (const Tiling& tiling : sliding_tilings(options))
    forms.push_back({tiling, "", kOrdinaryCosts});
  for (const Alternative& form : forms) {
    // The forward takes e4m3 operands as they are, and the backward in 16 bits.
    const Tiling& tiling = form.tiling;
    if (tiling.pass == Pass::forward ? options.decoded && !tiling.is_split() : options.fp8)
      continue;
    all.push_back(std::make_unique<HopperVariant>(form, options, dtype));
  }
  std::ranges::stable_sort(all, {},
                           [](const auto& one) { return std::pair(one->dim, one->dim_v); });
  return all;
}

std::optional<Target> target_on(const Target& architecture) {
  if (architecture != Target{Vendor::nvidia, kTarget.number}) return std::nullopt;
  return kTarget;
}

}  // namespace

const Family& family() {
  static constexpr Helper kEncode{"encode", "gpu/hopper/passes/encode.cu", true, "-fp8"};
  static const Family instance{.backend = Backend::hopper,
                               .name = "hopper",
                               .needs = "a Hopper GPU (sm_90)",
                               .target_on = target_on,
                               .typical_targets = {kTarget},
                               .variants = variants,
                               .encoder = &kEncode};
  return instance;
}

}  // namespace foveal::gpu::hopper
