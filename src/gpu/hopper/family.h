#pragma once

#include "gpu/schedule/family.h"

namespace foveal::gpu::hopper {

const Family& family();

}  // namespace foveal::gpu::hopper
