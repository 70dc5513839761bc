// NVRTC or hipRTC over the embedded sources. Neither needs a GPU.
#pragma once

#include <string>
#include <vector>

#include "gpu/target.h"

namespace foveal::gpu {

struct Program {
  Vendor vendor;
  std::string file;  ///< One of sources().
  std::vector<std::string> options;
};

struct Compiled {
  std::string binary;
  std::string log;  ///< With the assembler's report on registers, spills and wgmma.
};

/// Adds a folder to look for NVRTC in, such as a framework's wheel. Only the first use looks.
void add_compiler_folder(const std::string& folder);

/// Such as "NVRTC 13.0".
std::string compiler_version(Vendor vendor);

Compiled compile(const Program& program);

}  // namespace foveal::gpu
