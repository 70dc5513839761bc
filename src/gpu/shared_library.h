// NVIDIA's libraries load at run time, so that one build works with and without them.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace foveal::gpu {

/// A function of a library that is never unloaded.
template <class Signature>
class Symbol;

template <class Result, class... Arguments>
class Symbol<Result(Arguments...)> {
 public:
  Symbol(void* library, const char* name)
      : name_(name), function_(reinterpret_cast<Result (*)(Arguments...)>(dlsym(library, name))) {
    if (function_ == nullptr) {
      throw std::runtime_error(std::string("the installed CUDA libraries lack ") + name +
                               "; Foveal needs CUDA 12.1 or later");
    }
  }

  Result operator()(Arguments... arguments) const { return function_(arguments...); }
  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] void* address() const { return reinterpret_cast<void*>(function_); }

 private:
  const char* name_;
  Result (*function_)(Arguments...);
};

}  // namespace foveal::gpu
