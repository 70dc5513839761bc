#pragma once

#include "core/call.h"

namespace foveal::cpu {

const Kernels& kernels();

}  // namespace foveal::cpu
