#pragma once

#include "gpu/schedule/family.h"

namespace foveal::gpu::portable {

const Family& family();

}  // namespace foveal::gpu::portable
