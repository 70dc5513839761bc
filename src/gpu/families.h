// The families of GPU kernels, and which one serves a device or a target.
#pragma once

#include <map>

#include "gpu/schedule/family.h"

namespace foveal::gpu {

/// Those that run on GPUs of an architecture, fastest first.
std::vector<Platform> platforms_on(const Target& architecture);

/// Throws std::invalid_argument, naming the GPU, if `backend` cannot run on it.
Platform platform_of(Device device, Backend backend);

/// The same, but if the call names no back end, the fastest that has kernels for its head sizes.
/// Throws std::invalid_argument, naming those, if there is none.
Platform platform_of(const Call& call);

/// Whether it has kernels for the call's head sizes and options.
bool holds(const Platform& platform, const Call& call);

/// One for each set of tile sizes of every family.
std::vector<Platform> typical_platforms();

/// Every program that a call can need on a target, by name. Empty if no family compiles for it.
std::map<std::string, Program> all_programs(const Target& target);

}  // namespace foveal::gpu
