#pragma once

#include "core/call.h"

namespace foveal::gpu {

const Kernels& kernels();

}  // namespace foveal::gpu
