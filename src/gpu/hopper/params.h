// What the host and the Hopper kernels agree on.
#pragma once

#include "gpu/common/pass.h"

namespace foveal::gpu::hopper {

constexpr int kSharedBytes = 227 * 1024;
constexpr int kWarpgroupRows = 64;  ///< Resident rows per math warpgroup: wgmma's M.
constexpr int kPanelColumns = 64;   ///< 128 bytes, the widest swizzle.

/// The section of their loop at which math warpgroups take turns, in ping-pong scheduling.
enum class Section : int { none, gemms, exponentials };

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

  [[nodiscard]] FOVEAL_SHARED constexpr bool queries_resident() const {
    return gpu::queries_resident(pass);
  }
  /// With dO in registers, the dq pass forms rowsum(dout * out) itself.
  [[nodiscard]] FOVEAL_SHARED constexpr bool writes_statistics() const {
    return pass == Pass::dq && value_operand_in_registers;
  }
  /// In the fused pass, each warpgroup makes 64 rows by this many columns of a tile's dq: half of
  /// the rows up to head size 64, and half of the columns above.
  [[nodiscard]] FOVEAL_SHARED constexpr int dq_columns() const {
    return dim <= kPanelColumns ? dim : ceil_div(dim, 32) * 16;
  }
  /// Those of dq that one launch of a pass with resident queries makes. P K takes as many registers
  /// again, so wide heads need two launches.
  [[nodiscard]] FOVEAL_SHARED constexpr int launch_columns() const {
    return pass == Pass::precise_dq && dim > 160 ? 2 * kPanelColumns : dim;
  }
  [[nodiscard]] FOVEAL_SHARED constexpr int block_rows() const {
    return warpgroups * kWarpgroupRows;
  }
  /// The loaders are one more warpgroup.
  [[nodiscard]] FOVEAL_SHARED constexpr int threads() const { return 128 * (warpgroups + 1); }
};

/// A CUtensorMap over [batch][row][head][column].
struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Params : PassParams {
  TensorMap q, k, v, out, dout;
  /// Whole 16-byte pieces of the bias may be read below this address. 0 if its keys are not side by
  /// side.
  u64 bias_piece_limit;
};

}  // namespace foveal::gpu::hopper
