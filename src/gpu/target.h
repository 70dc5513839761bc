// What kernels are compiled for.
#pragma once

#include <array>
#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace foveal::gpu {

enum class Vendor : int { nvidia, amd };

struct Target {
  Vendor vendor = Vendor::nvidia;
  int number = 0;  ///< 89 for sm_89, and 0x942 for gfx942.
  /// The Hopper back end's target, sm_90a. All others, sm_90 among them, are the portable one's.
  bool hopper = false;

  /// From a name such as "sm_80" or "gfx942". None if no back end runs there.
  static std::optional<Target> named(std::string_view name);

  [[nodiscard]] std::string name() const;
  /// Of a warp, or a wavefront.
  [[nodiscard]] int lanes() const { return vendor == Vendor::amd ? 64 : 32; }
  /// The most that one block can have.
  [[nodiscard]] int shared_bytes() const;
  /// How many blocks with this much shared memory a multiprocessor holds.
  [[nodiscard]] int blocks_with(int bytes) const;

  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0.
  friend auto operator<=>(const Target&, const Target&) = default;
};

constexpr Target kHopper{Vendor::nvidia, 90, true};

/// One for each set of tile sizes.
inline constexpr std::array kKindsOfTarget{kHopper, Target{Vendor::nvidia, 80},
                                           Target{Vendor::nvidia, 89}, Target{Vendor::nvidia, 100},
                                           Target{Vendor::amd, 0x942}};

/// For messages.
constexpr const char* kSupportedTargets = "NVIDIA's sm_80 or later, or AMD's gfx90a or gfx942";

}  // namespace foveal::gpu
