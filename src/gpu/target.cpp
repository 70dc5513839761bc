#include "gpu/target.h"

#include <charconv>

namespace foveal::gpu {
namespace {

constexpr Target kMi200{Vendor::amd, 0x90a};
constexpr Target kMi300{Vendor::amd, 0x942};

}  // namespace

std::optional<Target> Target::named(std::string_view name) {
  Target nvidia;
  if (name.starts_with("sm_"))
    std::from_chars(name.data() + 3, name.data() + name.size(), nvidia.number);
  if (nvidia.number >= 80 && nvidia.name() == name) return nvidia;
  for (const Target& target : {kHopper, kMi200, kMi300}) {
    if (target.name() == name) return target;
  }
  return std::nullopt;
}

std::string Target::name() const {
  if (vendor == Vendor::amd) return *this == kMi200 ? "gfx90a" : "gfx942";
  return "sm_" + std::to_string(number) + (hopper ? "a" : "");
}

int Target::shared_bytes() const {
  if (vendor == Vendor::amd) return 64 * 1024;
  if (number == 80 || number == 87) return 163 * 1024;
  return (number >= 90 && number < 120 ? 227 : 99) * 1024;
}

int Target::blocks_with(int bytes) const {
  const int reserved = vendor == Vendor::nvidia ? 1024 : 0;  // By the driver, for each block.
  return (shared_bytes() + reserved) / (bytes + reserved);
}

}  // namespace foveal::gpu
