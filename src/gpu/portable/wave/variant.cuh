// The variant that is being compiled, and its shared memory.
#pragma once

#include "gpu/device/element.cuh"
#include "gpu/portable/params.h"

namespace foveal::gpu::portable {

constexpr Tiling kTiling{FOVEAL_TILING};
constexpr Options kOptions{FOVEAL_OPTIONS};
constexpr Layout kLayout(kTiling, kOptions);
constexpr Pass kPass = kTiling.pass;
constexpr bool kPrecise = kPass == Pass::precise_dq;
constexpr bool kByQueries = queries_resident(kPass);
constexpr bool kGathers = kOptions.select && kPass != Pass::dbias;
constexpr bool kListsTiles = kOptions.mask && kPass != Pass::dbias && !kGathers;
constexpr int kDim = kTiling.dim;
constexpr int kDimV = kTiling.dim_v;
constexpr bool kReadsValuesInKeys = reads_values_in_keys(kTiling, kOptions);
constexpr int kValueColumns = streamed_value_columns(kTiling, kOptions);
constexpr int kSlices = kTiling.slices;
constexpr int kOwnDim = kDim / kSlices;  ///< The columns of a wave's slice.
constexpr int kOwnDimV = kDimV / kSlices;
constexpr int kWaveRows = kTiling.wave_rows;
constexpr int kBlockRows = kTiling.block_rows();
constexpr int kTileRows = kTiling.tile_rows;
constexpr int kStepRows = kTiling.step_rows;

FOVEAL_DEVICE char* shared_memory() {
#ifdef FOVEAL_AMD
  __shared__ uint4 memory[kLayout.bytes / 16];
#else
  extern __shared__ __align__(128) uint4 memory[];
#endif
  return reinterpret_cast<char*>(memory);
}

template <class T>
FOVEAL_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(shared_memory() + offset);
}

/// A place in a 16-bit tile in shared memory, at a multiple of 8 rows and of 16 columns.
template <int kColumns>
struct Corner {
  static constexpr int kPitch = pitch_bytes(kColumns);

  int offset;      ///< Of its row.
  int across = 0;  ///< In bytes.

  [[nodiscard]] FOVEAL_DEVICE Corner from(int row, int column) const {
    return {offset + row * kPitch, across + 2 * column};
  }

  /// The offset of an element, which must be within the corner's line of 64 columns.
  [[nodiscard]] FOVEAL_DEVICE int at(u32 row, u32 column) const {
    if constexpr (!is_swizzled(kColumns))
      return static_cast<int>(row * kPitch + 2 * column) + offset + across;
    const u32 in_line = (2 * column + (across & 127)) ^ (row % 8 * 16);
    return static_cast<int>(row * kPitch + in_line) + offset + (across & ~127);
  }
};

/// Which operand of `left * transpose(right)` a fragment is.
enum class Operand : int { left, right };

}  // namespace foveal::gpu::portable
