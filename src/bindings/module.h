// The parts of the private Python module foveal._core. python/foveal/_core.pyi describes them.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>

#include "foveal/attention.h"

namespace foveal::bindings {

Backend backend_from(std::optional<std::string_view> name);

void bind_attention(nanobind::module_& module);
void bind_kernels(nanobind::module_& module);
void bind_parallel(nanobind::module_& module);
void bind_xla(nanobind::module_& module);

}  // namespace foveal::bindings
