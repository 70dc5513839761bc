// Kernels for the emulated machine: their source is compiled for the host, to a shared library.
#pragma once

#include <map>
#include <string>

#include "machine.h"

namespace emulation {

struct Program {
  Program(const char* source, int count, const char* const* texts, const char* const* names);

  /// Takes the options of hipRTC or of NVRTC. Returns whether it has left `code`.
  bool compile(int count, const char* const* options);

  std::map<std::string, std::string> files;
  std::string log;
  std::string code;  ///< The library's path.
};

void* load(const void* code);

struct Kernel {
  Launch launch;
  unsigned shared_bytes;  ///< The most that a launch may ask for.

  /// Null if the module has none of that name.
  static Kernel* find(void* module, const char* name);

  void run(unsigned blocks, unsigned threads, const void* params) const;
};

}  // namespace emulation
