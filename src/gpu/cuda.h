// What only the Hopper back end asks of CUDA's driver.
#pragma once

#include <array>
#include <cstdint>

namespace foveal::gpu {

/// A four-axis array, innermost axis first, copied in boxes.
struct BoxedArray {
  void* data = nullptr;
  std::array<std::uint64_t, 4> shape{};
  std::array<std::uint64_t, 3> outer_strides{};  ///< In bytes.
  std::array<std::uint32_t, 4> box{};
  bool swizzled = true;  ///< Then its elements have 16 bits, and else 64.
};

/// Needs a live Stream.
void encode_tensor_map(void* map, const BoxedArray& array);

}  // namespace foveal::gpu
