#pragma once

#include "core/call.h"

namespace foveal::gpu {

const Kernels& hopper_kernels();

}  // namespace foveal::gpu
