// What the host and the Hopper kernels agree on.
#pragma once

#include "gpu/common/pass.h"

namespace foveal::gpu::hopper {

constexpr int kSharedBytes = 227 * 1024;
constexpr int kWarpgroupRows = 64;  ///< Resident rows per math warpgroup: wgmma's M.
constexpr int kPanelColumns = 64;   ///< 128 bytes, the widest swizzle.
constexpr int kNoBoxes = -1;

FOVEAL_SHARED constexpr int tile_bytes(int rows, int columns) {
  return rows * ceil_div(columns, kPanelColumns) * 2 * kPanelColumns;
}

/// The section of their loop at which math warpgroups take turns, in ping-pong scheduling.
enum class Section : int { none, gemms, exponentials };

/// Of the kernels in gpu/hopper/split, where one math warpgroup makes P or dS for 64 resident rows,
/// and two more share the accumulators' columns. All zero for the other kernels.
struct Split {
  int blocks = 0;  ///< In a cluster. Each has its own resident rows, and loads part of a tile.
  int held_columns = 0;  ///< Of the resident Q or K, in registers.
  /// A tile's weights are used only after the next tile's scores, so that those GEMMs overlap the
  /// next softmax. That takes one more stage.
  bool lags = false;
  bool values_in_keys = false;  ///< V is read from K's first columns.
};

// Of the kernels for short windows, in gpu/hopper/sliding. They take queries in strips of eight
// tokens, in eight heads.
constexpr int kStripTokens = 8;
constexpr int kTileHeads = 8;
constexpr int kSlidingReach = 128;  ///< The keys that a query can see outside its strip.

/// All zero for the other kernels. The forward has only `scored_keys`.
struct Sliding {
  /// Math warpgroups that make P, dS and dq, of a tile each in turn. The others sum dv and dk.
  int scorers = 0;
  int slots = 0;        ///< Strips of K and V in shared memory.
  int scored_keys = 0;  ///< At a time.
  int dq_columns = 0;   ///< At a time.
  int out_stages = 0;
};

/// Everything that shapes one kernel. The table of them is in gpu/hopper/tilings.cpp.
struct Tiling {
  Pass pass;
  int dim;
  int dim_v;
  int warpgroups;                   ///< Math warpgroups, each with its own resident rows.
  int tile_rows;                    ///< Rows of a streamed tile.
  int score_stages;                 ///< Buffers for the streamed one of Q and K,
  int value_stages;                 ///< and for the streamed one of V and dO.
  int resident_stages;              ///< Buffers for each resident operand.
  bool score_operand_in_registers;  ///< The resident one of Q and K,
  bool value_operand_in_registers;  ///< and the resident one of V and dO.
  /// Exponentials issue slowly, so the backward interleaves them with arithmetic that needs dP.
  /// Only this many groups of 16 columns are exponentiated earlier, while dP's GEMM runs.
  int early_groups;
  Section ping_pong;
  Split split{};
  Sliding sliding{};

  [[nodiscard]] FOVEAL_SHARED constexpr bool queries_resident() const {
    return gpu::queries_resident(pass);
  }
  /// Where keys are resident. With one stage more than Q, their copy can start before Q's stage is
  /// free. The pass that makes only dv frees that before it reads them.
  [[nodiscard]] FOVEAL_SHARED constexpr int statistics_stages() const {
    return score_stages + (pass == Pass::dv ? 2 : 1);
  }
  /// The dq pass forms rowsum(dout * out) itself where shared memory has room for out.
  [[nodiscard]] FOVEAL_SHARED constexpr bool writes_statistics() const {
    if (slides()) return true;
    return pass == Pass::precise_dq ? dim <= 128 : pass == Pass::dq && value_operand_in_registers;
  }
  /// Whether the pass can add its dS to a BiasBand. Behind a softcap, dS is not the bias's
  /// gradient.
  [[nodiscard]] FOVEAL_SHARED constexpr bool sums_bias(Options options) const {
    return pass == Pass::dq && dim <= 128 && options.bias_bytes() > 0 && !options.softcap &&
           !options.alibi && !options.decoded && !options.ring && !options.mask;
  }
  /// Whether it can store its dS for Pass::stored_dq. That needs tiles on a grid, so of the options
  /// that make the planner place them, only a 16-bit bias is served. It must be the only score
  /// option, because dbias is summed from the same values, and a softcap would scale those.
  [[nodiscard]] FOVEAL_SHARED constexpr bool stores_ds(Options options) const {
    if ((pass != Pass::dk_dv && pass != Pass::dk) || dim < 128) return false;
    const bool has_bias = options.bias;
    options.bias = false;
    return options.may_be_dense() && !(has_bias && options.any());
  }
  /// Whether it can start before all heads have their statistics. See PassParams::late_heads.
  [[nodiscard]] FOVEAL_SHARED constexpr bool starts_early(Options options) const {
    return !queries_resident() && !slides() && !options.select && !options.ring;
  }
  /// Whether dk and dv together fit a stage of dS, on their way out.
  [[nodiscard]] FOVEAL_SHARED constexpr bool stages_keys() const {
    return pass == Pass::dq_dk_dv && dim <= kPanelColumns;
  }
  /// In the fused pass, each warpgroup makes 64 rows by this many columns of a tile's dq: half of
  /// the rows up to head size 64, and half of the columns above.
  [[nodiscard]] FOVEAL_SHARED constexpr int dq_columns() const {
    return dim <= kPanelColumns ? dim : ceil_div(dim, 32) * 16;
  }
  /// Those of dq that one launch of a pass with resident queries makes. Wide heads need several
  /// where P K takes as many registers again, or where no summers share the columns.
  [[nodiscard]] FOVEAL_SHARED constexpr int launch_columns() const {
    if (pass == Pass::stored_dq && dim > 256) return dim == 512 ? 256 : 192;
    if (pass != Pass::precise_dq || dim <= 160) return dim;
    return (is_split() ? 4 : 2) * kPanelColumns;
  }
  [[nodiscard]] FOVEAL_SHARED constexpr int block_rows() const {
    if (takes_strips()) return (tile_rows - kSlidingReach) * kTileHeads;
    return greater(warpgroups, split.blocks) * kWarpgroupRows;
  }
  /// With a single math warpgroup, the GEMMs of one block overlap the softmax of another.
  [[nodiscard]] FOVEAL_SHARED constexpr int blocks_per_sm() const {
    return warpgroups == 1 && !is_split() ? 2 : 1;
  }
  [[nodiscard]] FOVEAL_SHARED constexpr int shared_bytes() const {
    return (kSharedBytes + 1024) / blocks_per_sm() - 1024;  // The GPU keeps 1 KB for each block.
  }
  /// Whether it serves `keep_first`. Four warpgroups lack the registers.
  [[nodiscard]] FOVEAL_SHARED constexpr bool masks_kept_keys() const {
    return queries_resident() && warpgroups < 4;
  }
  /// The loaders are one more warpgroup, or two to read weights.
  [[nodiscard]] FOVEAL_SHARED constexpr int threads() const {
    return 128 * (warpgroups + (is_split() ? 3 : reads_weights() ? 2 : 1));
  }

  [[nodiscard]] FOVEAL_SHARED constexpr bool slides() const { return pass == Pass::sliding; }
  /// Whether it is the forward in gpu/hopper/sliding.
  [[nodiscard]] FOVEAL_SHARED constexpr bool takes_strips() const {
    return pass == Pass::forward && sliding.scored_keys > 0;
  }
  [[nodiscard]] FOVEAL_SHARED constexpr bool is_split() const { return split.blocks > 0; }
  /// Whether it is the kernel in gpu/hopper/bundled. Its streamed rows are keys.
  [[nodiscard]] FOVEAL_SHARED constexpr bool reads_weights() const {
    return pass == Pass::dk && !is_split();
  }
  /// Whether it can leave its P and dS for that kernel.
  [[nodiscard]] FOVEAL_SHARED constexpr bool stores_weights(Options options) const {
    return options.select && pass == Pass::dq && split.values_in_keys;
  }
  /// Whether V or dO has tiles of its own in shared memory: resident ones, and streamed ones.
  [[nodiscard]] FOVEAL_SHARED constexpr bool keeps_values() const {
    return needs_dp(pass) && (queries_resident() || !split.values_in_keys);
  }
  [[nodiscard]] FOVEAL_SHARED constexpr bool streams_values() const {
    return !queries_resident() || !split.values_in_keys;
  }
  /// Whether each summer adds its columns of dv to those of dk, in one accumulator.
  [[nodiscard]] FOVEAL_SHARED constexpr bool merges_gradients() const {
    return pass == Pass::dk_dv && split.values_in_keys;
  }
  /// Whether one summer has all of dv, and the other all of dk.
  [[nodiscard]] FOVEAL_SHARED constexpr bool deals_gradients() const {
    return pass == Pass::dk_dv && !split.values_in_keys;
  }
  /// Whether a summer multiplies the weights with tiles of V or dO, and not of Q or K.
  [[nodiscard]] FOVEAL_SHARED constexpr bool sums_values(int summer) const {
    return streams_values() && (!needs_dp(pass) || (deals_gradients() && summer == 0));
  }
  [[nodiscard]] FOVEAL_SHARED constexpr int summers_of(bool values) const {
    if (merges_gradients()) return 2;
    return int{sums_values(0) == values} + int{sums_values(1) == values};
  }
  /// The columns of one of the two summers, in whole panels unless it has all of dv or dk.
  [[nodiscard]] FOVEAL_SHARED constexpr int summed_columns(int summer) const {
    if (deals_gradients()) return summer == 0 ? dim_v : dim;
    const int all = needs_dp(pass) ? launch_columns() : dim_v;
    const int first = all / (2 * kPanelColumns) * kPanelColumns;
    return summer == 0 ? first : all - first;
  }
  /// Of two stages of P, dS or both.
  [[nodiscard]] FOVEAL_SHARED constexpr int weight_columns() const {
    return (pass == Pass::dk_dv || pass == Pass::precise_dq ? 4 : 2) * tile_rows;
  }
  /// Whether the scorer sends the summers numbers for each row, beside the weights.
  [[nodiscard]] FOVEAL_SHARED constexpr bool sends_factors() const {
    return pass == Pass::forward || pass == Pass::precise_dq;
  }
  /// A block's warpgroups share 512 registers per thread index. Each starts with a quarter.
  [[nodiscard]] FOVEAL_SHARED constexpr int summer_registers(int summer) const {
    const int sums = summed_columns(summer) / (pass == Pass::precise_dq ? 1 : 2);
    return greater(sums + (sums < 128 ? 40 : 32), 128);
  }
  [[nodiscard]] FOVEAL_SHARED constexpr int scorer_registers(bool gathers) const {
    return greater(512 - (gathers ? 40 : 24) - summer_registers(0) - summer_registers(1), 128);
  }
  /// The columns of dv or dk that a math warpgroup of the sliding pass sums.
  [[nodiscard]] FOVEAL_SHARED constexpr int sliding_columns(int warpgroup, bool of_values) const {
    return warpgroup != (of_values ? sliding.scorers : 2) ? 0 : of_values ? dim_v : dim;
  }
  /// Its matrices, and the 26 that wgmma cannot use. A scorer gets more where there is room.
  [[nodiscard]] FOVEAL_SHARED constexpr int sliding_registers(int warpgroup) const {
    if (warpgroup < sliding.scorers) return sliding.scored_keys + (dim > 128 ? 32 : 56);
    const int columns = sliding_columns(warpgroup, true) + sliding_columns(warpgroup, false);
    return ceil_div(columns / 64 * (kSlidingReach + kStripTokens) / 2 + 26, 8) * 8;
  }
  /// Of the other kernels' math warpgroups.
  [[nodiscard]] FOVEAL_SHARED constexpr int math_registers(bool gathers) const {
    if (reads_weights()) return 208;
    if (warpgroups == 2) return gathers ? 232 : 240;
    if (warpgroups > 2) return warpgroups == 4 ? 112 : 160;
    return gathers && queries_resident() ? 216 : 224;
  }
  /// The loaders get the rest of what the block starts with. They need more to gather.
  [[nodiscard]] FOVEAL_SHARED constexpr int loader_registers(bool gathers) const {
    const int each = 65536 / (threads() * blocks_per_sm()) / 8 * 8;
    if (slides()) return 512 - sliding_registers(0) - sliding_registers(1) - sliding_registers(2);
    if (reads_weights()) return 2 * each - math_registers(gathers);
    if (!is_split()) return each - warpgroups * (math_registers(gathers) - each);
    return 512 - scorer_registers(gathers) - summer_registers(0) - summer_registers(1);
  }
};

/// A CUtensorMap over [batch][row][head][column].
struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// Stored P and dS are added to one sum, so they need a common factor. Where `scale` is of a usual
/// size, dS stays as it is, since fp16 has no range to spare for it.
struct WeightFactors {
  float of_p;
  float of_ds;
  float of_sums;  ///< Those of dq and of dk.
};

struct Params : PassParams {
  TensorMap q, k, v, out, dout;
  TensorMap dk_map, dv_map;  ///< For Tiling::stages_keys(), in boxes of 16 rows.
  /// Whole 16-byte pieces of the bias may be read below this address. 0 if its keys are not side by
  /// side.
  u64 bias_piece_limit;
  bool causal;
  View resident;  ///< Q or K, for Split::held_columns.

  View q_rows, k_rows, v_rows, dout_rows;  ///< For cp.async.

  // Short windows.
  int keys_behind;   ///< The most that a query sees before its own position,
  int keys_ahead;    ///< and after it.
  int strips_ahead;  ///< How far the newest keys lead the queries.
  bool align_end;

  // With `select`.
  Gathers gathers;
  int groups;      ///< KeySelection::groups
  int box_log2;    ///< Of the rows in a box of the streamed side's maps, or kNoBoxes.
  int draws_log2;  ///< How often an item that scatters is drawn.
  Bundles bundles;
  WeightFactors weight_factors;
  TensorMap weights;  ///< Bundles::weights, with dS and P as two heads.
};

}  // namespace foveal::gpu::hopper
