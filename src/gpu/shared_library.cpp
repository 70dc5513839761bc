#include "gpu/shared_library.h"

#include <cstdlib>

namespace foveal::gpu {
namespace {

Folders installed(const char* variable, const char* otherwise, const char* inner) {
  Folders folders{""};
  if (const char* home = std::getenv(variable)) folders.emplace_back(home) /= inner;
  folders.emplace_back(otherwise) /= inner;
  return folders;
}

}  // namespace

Folders cuda_folders() { return installed("CUDA_HOME", "/usr/local/cuda", "lib64"); }
Folders rocm_folders() { return installed("ROCM_PATH", "/opt/rocm", "lib"); }

std::filesystem::path folder_of(void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 ? std::filesystem::path(info.dli_fname).parent_path() : "";
}

void* open_library(const char* title, const std::vector<const char*>& names, const Folders& folders,
                   const char* advice) {
  std::string files;
  for (const char* name : names) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return library;
    files += (files.empty() ? "" : " or ") + std::string(name);
  }
  std::string tried;
  for (const auto& folder : folders) {
    for (const char* name : names) {
      if (void* library = dlopen((folder / name).c_str(), RTLD_NOW)) return library;
    }
    tried += (tried.empty() ? "" : ", ") + (folder.empty() ? "the library path" : folder.string());
  }
  throw std::runtime_error("cannot find " + std::string(title) + " (" + files + ") in " + tried +
                           ". " + advice);
}

}  // namespace foveal::gpu
