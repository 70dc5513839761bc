// What is compiled in one go.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include "foveal/tensor.h"
#include "gpu/runtime/target.h"

namespace foveal::gpu {

struct Program {
  Target target;
  std::string name;  ///< Unique on its target, such as "forward-128x128-bf16-softcap".
  std::string file;  ///< One of sources().
  std::vector<std::string> defines{};
  std::string tiles{};  ///< Their sizes, for the log.

  /// Makes it the variant for a 16-bit dtype.
  void set_dtype(DType dtype) {
    name += dtype == DType::float16 ? "-fp16" : "-bf16";
    defines.emplace_back(dtype == DType::float16 ? "-DFOVEAL_FLOAT16=1" : "-DFOVEAL_FLOAT16=0");
  }
};

/// A file of small kernels, which has no variants but for the dtype.
struct Helper {
  const char* name;
  const char* file;
  bool has_dtype = true;
  const char* option = "";  ///< How its name ends, if only calls with some option need it.
  const char* define = nullptr;

  [[nodiscard]] Program program(const Target& target, DType dtype) const {
    Program program{target, name, file};
    if (has_dtype) program.set_dtype(dtype);
    program.name += option;
    if (define != nullptr) program.defines.emplace_back(define);
    return program;
  }
};

/// Whether an environment variable is set, and neither empty nor "0".
inline bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

}  // namespace foveal::gpu
