// The portable kernels, for any supported GPU. docs/portable.md describes them.
#include "gpu/portable/family.h"

#include "gpu/portable/tilings.h"

namespace foveal::gpu::portable {
namespace {

class PortableVariant final : public Variant {
 public:
  PortableVariant(const Tiling& t, const Target& target, Options given, DType dtype)
      : threads_(t.waves * target.lanes()), shared_bytes_(Layout(t, given).bytes) {
    // These kernels find out at run time whether they serve a ring step, and have no FP8.
    options = given;
    options.ring = options.fp8 = false;
    describe(t, target, dtype, "gpu/portable/passes/",
             {static_cast<int>(t.pass), t.dim, t.dim_v, t.waves, t.parts, t.wave_rows, t.tile_rows,
              t.step_rows, t.stages, int{t.score_operand_in_registers},
              int{t.value_operand_in_registers}, t.blocks, t.slices});
    if (is_fused(pass)) program.file = "gpu/portable/passes/fused_gradient.cu";
    blocks_per_sm = t.blocks;
    dq_layout.columns = dim;
  }

  [[nodiscard]] int fusion_break_even(const Call&) const override { return 384; }

  void launch(const Launcher& launcher, const Call& call, const PassParams& common,
              const SelectPlan& select, const View&, const View& dout) const override {
    // A smaller grid of several blocks per SM would still be spread over all SMs. So the grid is
    // full, and the blocks that land on a reserved SM leave. AMD's kernels cannot tell where they
    // are.
    const bool spreads = blocks_per_sm > 1 && program.target.vendor == Vendor::nvidia;
    const int usable = launcher.usable_sms();
    const int sms = spreads ? launcher.gpu().sms : usable;
    const Gathers* gathers = select.gathers_of(common.work);
    const Params params{common,
                        call.q,
                        call.k,
                        call.v,
                        dout,
                        spreads ? usable : kNoRow,
                        (sms - usable) * blocks_per_sm,
                        call.selection,
                        gathers != nullptr ? *gathers : Gathers{},
                        call.values_in_keys,
                        select.documents,
                        call.ring_step.keys};
    launcher.launch(program, kernel(), {i64{sms} * blocks_per_sm, threads_, shared_bytes_},
                    &params);
  }

 private:
  int threads_;
  int shared_bytes_;
};

Variants variants(const Target& target, Options options, DType dtype) {
  Variants all;
  for (const Tiling& tiling : tilings_for(options, target)) {
    all.push_back(std::make_unique<PortableVariant>(tiling, target, options, dtype));
  }
  return all;
}

}  // namespace

const Family& family() {
  static const Family instance{
      .backend = Backend::portable,
      .name = "portable",
      .needs = kSupportedTargets,
      .target_on = [](const Target& architecture) { return std::optional(architecture); },
      .typical_targets = {{Vendor::nvidia, 80},
                          {Vendor::nvidia, 89},
                          {Vendor::nvidia, 100},
                          {Vendor::amd, 0x942}},
      .variants = variants};
  return instance;
}

}  // namespace foveal::gpu::portable
