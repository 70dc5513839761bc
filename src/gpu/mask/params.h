// The parameter of the kernels that plan a UserMask.
#pragma once

#include "core/user_mask.h"
#include "gpu/plan/plan.h"

namespace foveal::gpu {

struct MaskParams : PlanParams {
  UserMask given;
};

}  // namespace foveal::gpu
