// Tiles in shared memory, accumulators and operands in a warpgroup's registers, and their GEMMs.
#pragma once

#include "gpu/hopper/pipeline/roles.cuh"
#include "gpu/hopper/ptx/wgmma.cuh"

namespace foveal::gpu::hopper {

/// The first of a math warp's 16 rows, among the item's resident ones. Math warps start at warp 4.
FOVEAL_DEVICE u32 warp_first_row() {
  return (kTiling.is_split() ? threadIdx.x / 32 % 4 + 4 * pair_rank() : threadIdx.x / 32 - 4) * 16;
}

/// In registers, a math thread holds rows thread_row(0) and thread_row(1), and of every eight
/// columns the two from thread_column().
FOVEAL_DEVICE int thread_row(int half) {
  return static_cast<int>(warp_first_row() + threadIdx.x % 32 / 4) + 8 * half;
}
FOVEAL_DEVICE int thread_column() { return static_cast<int>(threadIdx.x % 4 * 2); }

/// The distance from the thread's first column to its i-th.
FOVEAL_DEVICE constexpr int column_step(int i) { return i / 2 * 8 + i % 2; }

/// 64 x kColumns in fp32 registers.
template <int kColumns>
struct Accumulator {
  static constexpr int kPerRow = kColumns / 4;
  float x[kColumns / 2];

  /// The thread's i-th column of one of its two rows.
  FOVEAL_DEVICE float& at(int half, int i) { return x[i / 2 * 4 + half * 2 + i % 2]; }

  /// Calls visit(value, half, i) for all that the thread holds.
  template <class Visitor>
  FOVEAL_DEVICE void each(Visitor visit) {
    FOVEAL_UNROLL
    for (int j = 0; j < kColumns / 2; ++j) visit(x[j], j / 2 % 2, j / 4 * 2 + j % 2);
  }

  FOVEAL_DEVICE void clear() {
    each([](float& value, int, int) { value = 0; });
  }

  /// Keeps the compiler from moving uses across the issue of, or the wait for, a GEMM.
  FOVEAL_DEVICE void pin() {
    each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
  }
};

/// 64 x kColumns in 16-bit registers: the left operand of a GEMM.
template <int kColumns>
struct Operand {
  u32 x[kColumns / 4];

  FOVEAL_DEVICE void round_from(const Accumulator<kColumns>& acc) {
    FOVEAL_UNROLL
    for (int j = 0; j < kColumns / 4; ++j) x[j] = pack(acc.x[2 * j], acc.x[2 * j + 1]);
    pin();
  }

  FOVEAL_DEVICE void pin() {
    FOVEAL_UNROLL
    for (u32& pair : x) asm volatile("" : "+r"(pair)::"memory");
  }

  /// Columns 16 * step to 16 * step + 15.
  [[nodiscard]] FOVEAL_DEVICE const u32* columns(int step) const { return &x[4 * step]; }
};

/// Four 8 x 8 matrices of 16-bit values. Each lane gives the address of one row.
template <bool kTransposed>
FOVEAL_DEVICE void load_matrices(u32 address, u32* x) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
  }
}

/// wgmma's descriptor of what starts `bytes` into the tile at `offset`. The two distances are those
/// between panels, and between groups of eight rows.
template <int kPanelBytes, int kGroupBytes, bool kSwizzled>
FOVEAL_DEVICE u64 describe_tile(u32 offset, u32 bytes) {
  // All count units of 16 bytes.
  constexpr u32 kHigh = (kGroupBytes >> 4) | (kSwizzled ? 1U << 30 : 0);
  const u32 start = (shared_address(0) >> 4 & 0x3fff) + (offset >> 4);
  const u32 low = start + ((bytes >> 4) | (kPanelBytes >> 4 << 16));
  u64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(kHigh));
  return descriptor;
}

/// kRows x kColumns in shared memory, as panels of 64 columns with the 128-byte swizzle. In a tile
/// of e4m3, each pair of values counts as a column.
/// With a smaller kPanelStep, panels start that many columns apart and overlap.
template <int kRows, int kColumns, int kPanelStep = kPanelColumns>
struct Tile {
  static constexpr int kPanels = ceil_div(kColumns, kPanelStep);
  static constexpr int kPanelBytes = kRows * 128;
  static constexpr int kBytes = kPanels * kPanelBytes;
  u32 offset;

  [[nodiscard]] FOVEAL_DEVICE Tile<kRows, kPanelColumns> panel(int index) const {
    return {offset + index * kPanelBytes};
  }

  /// Descriptors of 16 columns, and of 16 rows.
  [[nodiscard]] FOVEAL_DEVICE u64 columns(int step) const {
    return describe(step / kSteps * kPanelBytes + step % kSteps * 32);
  }
  [[nodiscard]] FOVEAL_DEVICE u64 rows(int step) const { return describe(step * 16 * 128); }

  /// Moves 16 columns of the warp's 16 rows between here and an Operand's four registers. With
  /// another `thread` of the same lane, it reads the rows of that one's warp.
  FOVEAL_DEVICE void read(int step, u32* x, u32 thread = threadIdx.x % 128) const {
    load_matrices<false>(lane_address(step, thread), x);
  }
  FOVEAL_DEVICE void write(int step, const u32* x) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     lane_address(step, threadIdx.x % 128)),
                 "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                 : "memory");
  }

  /// The lane's address in a transposing ldmatrix or stmatrix, for the first 16 rows and the warp's
  /// 16 columns.
  [[nodiscard]] FOVEAL_DEVICE u32 transposed_address() const {
    const u32 row = threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8;
    const u32 piece = threadIdx.x % 128 / 32 * 2 + threadIdx.x / 8 % 2;
    return shared_address(offset + row * 128 + (piece ^ row % 8) * 16);
  }

 private:
  static constexpr int kSteps = kPanelStep / 16;

  [[nodiscard]] FOVEAL_DEVICE u64 describe(u32 bytes) const {
    return describe_tile<kPanelBytes, 1024, true>(offset, bytes);
  }

  [[nodiscard]] FOVEAL_DEVICE u32 lane_address(int step, u32 thread) const {
    const u32 row = thread / 32 * 16 + thread % 16;
    const u32 first = row * 128 + ((thread % 32 / 16) ^ (row % 8)) * 16;
    return (shared_address(offset + first) ^ (step % kSteps * 32)) + step / kSteps * kPanelBytes;
  }
};

template <bool kAdd, int kRows, class Left>
FOVEAL_DEVICE void add_step(Accumulator<kRows>& acc, Left a, u64 b) {
  if constexpr (kOptions.fp8) {
    Wgmma<kRows>::template issue_e4m3<kAdd>(acc.x, a, b);
  } else {
    Wgmma<kRows>::template issue<kAdd, false, false>(acc.x, a, b);
  }
}

// Each GEMM below is one group for wait_gemms().

/// Starts acc = a * b^T, or adds that if kAdd. `a` is a Tile or an Operand. A narrow `acc` takes
/// the first rows of `b`.
template <bool kAdd = false, int kUsedRows, int kRows, int kColumns, class Left>
FOVEAL_DEVICE void multiply_transposed(Accumulator<kUsedRows>& acc, const Left& a,
                                       Tile<kRows, kColumns> b) {
  begin_gemm();
  add_step<kAdd>(acc, a.columns(0), b.columns(0));
  FOVEAL_UNROLL
  for (int step = 1; step < kColumns / 16; ++step)
    add_step<true>(acc, a.columns(step), b.columns(step));
  commit_gemm();
}

/// Starts acc += a * b, or acc = a * b unless kAdd. A narrow `a` takes the first rows of `b`.
template <bool kAdd = true, int kUsedRows, int kRows, int kColumns>
FOVEAL_DEVICE void multiply_add(Accumulator<kColumns>& acc, const Operand<kUsedRows>& a,
                                Tile<kRows, kColumns> b) {
  if constexpr (kAdd) acc.pin();
  begin_gemm();
  Wgmma<kColumns>::template issue<kAdd, false, true>(acc.x, a.columns(0), b.rows(0));
  FOVEAL_UNROLL
  for (int step = 1; step < kUsedRows / 16; ++step) {
    Wgmma<kColumns>::template issue<true, false, true>(acc.x, a.columns(step), b.rows(step));
  }
  commit_gemm();
}

constexpr u32 kNoResult = 0xffc01234U;  ///< A NaN that arithmetic never gives.

/// Has no effect, but needs `value` here. That stops ptxas from delaying the arithmetic behind it
/// until after the wait for a GEMM that it should overlap.
FOVEAL_DEVICE void demand(float value) {
  // Without the vote, ptxas would take the loops around this for divergent.
  if (!__any_sync(kAllLanes, __float_as_uint(value) == kNoResult)) return;
  if constexpr (kGathers) {
    // With a trap, ptxas confines these kernels to the registers that they start with.
    asm volatile("nanosleep.u32 0;" ::: "memory");
  } else {
    __trap();
  }
}

/// Waits for the GEMM that writes `acc`, after which kLater more were issued.
template <int kLater, int kColumns>
FOVEAL_DEVICE void await(Accumulator<kColumns>& acc) {
  wait_gemms<kLater>();
  acc.pin();
}

}  // namespace foveal::gpu::hopper
