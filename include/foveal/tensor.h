// Views of memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>

namespace foveal {

enum class DType : std::uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  int32,
  int64,
  float8_e4m3fn,
  boolean,        ///< One byte each.
  float8_e8m0fnu  ///< 2^(byte - 127), or NaN for 255.
};

enum class DeviceKind : std::uint8_t { cpu, cuda, rocm };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// A strided view. A default-constructed one stands for an argument that was not given.
struct Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device{};
  int rank = -1;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  ///< In elements.

  [[nodiscard]] bool given() const { return rank >= 0; }
};

}  // namespace foveal
