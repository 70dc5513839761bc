// NVRTC over the embedded sources. It needs no GPU.
#pragma once

#include <string>
#include <vector>

namespace foveal::gpu {

struct Program {
  std::string file;  ///< One of sources().
  std::vector<std::string> options;
};

struct Compiled {
  std::string binary;
  std::string log;  ///< With the assembler's report on registers, spills and wgmma.
};

/// Adds a folder to look for NVRTC in, such as a framework's wheel. Only the first use looks.
void add_compiler_folder(const std::string& folder);

std::string compiler_version();

Compiled compile(const Program& program);

}  // namespace foveal::gpu
