#include "bindings/module.h"

NB_MODULE(_core, module) {  // NOLINT: the macro's own code
  foveal::bindings::bind_attention(module);
  foveal::bindings::bind_kernels(module);
  foveal::bindings::bind_parallel(module);
#ifdef FOVEAL_XLA
  foveal::bindings::bind_xla(module);
#endif
}
