#pragma once

#include "core/call.h"

namespace foveal::cpu {

const Kernels& kernels();

/// Throws what a pass would, if a selection repeats an index.
void check_lists(const Call& call, int threads);

}  // namespace foveal::cpu
