// The interface of a family of attention kernels, such as Hopper's. gpu/families.cpp lists them.
//
// A family supplies only the kernels of gpu/common/pass.h. The plan, the choice of passes and the
// small kernels around them are the same for all.
#pragma once

#include <array>
#include <memory>

#include "gpu/common/pass.h"
#include "gpu/common/quantize.h"
#include "gpu/jit/launcher.h"

namespace foveal::gpu {

/// Of q, k and v in a call with fp8.
using Formats = std::array<Format, 3>;

/// For kernels that multiply in 16 bits.
constexpr Formats kRoundedFormats{Format::rounded, Format::rounded, Format::rounded};

/// When a backward with stored dS becomes quicker than the two passes.
struct StoredBreakEven {
  int queries;  ///< On average, more than this many must see each key.
  /// Whether the gain is only a few percent. It is then lost by many or small rounds, by splitting
  /// GQA groups, or by planning a dense batch, which otherwise needs no plan.
  bool slim = false;
};

/// One compiled attention kernel: a pass, its tile sizes and its options.
struct Variant {
  Pass pass{};
  int dim = 0;  ///< The largest head sizes that it takes.
  int dim_v = 0;
  int block_rows = 0;  ///< Resident rows.
  int tile_rows = 0;   ///< Streamed rows.
  int dq_columns = 0;  ///< Those that one launch of Pass::precise_dq or Pass::stored_dq makes.
  int blocks_per_sm = 1;
  bool writes_statistics = false;  ///< It forms rowsum(dout * out), so no kernel must before it.
  bool starts_early = false;       ///< It serves PassParams::late_heads.
  bool keeps_up_dq = false;        ///< It can zero and round dq's accumulator. See DqProgress.
  bool sums_bias = false;          ///< It can add its dS to a BiasBand.
  bool folds_heads = false;        ///< Its streamed tiles of queries can hold several heads.
  bool computes_items = false;     ///< It can do without a plan. See gpu/plan/dense_work.h.
  bool reads_weights = false;      ///< Those that the dq pass stores: see Bundles.
  int most_fold_log2 = kMaxFoldLog2;
  int slabs_per_sm = 0;                 ///< Where keys are resident: the Slabs that an SM works on.
  StoredBreakEven stored_break_even{};  ///< Of Pass::stored_dq.
  DqAccumulator dq_layout{};            ///< The columns of its accumulator, in the fused pass.
  Formats formats = kRoundedFormats;
  Options options{};
  Program program{};

  virtual ~Variant() = default;

  /// Of several variants for the same pass and head sizes, a call takes the quickest that suits it,
  /// and among equals the first.
  [[nodiscard]] virtual bool suits(const Call&) const { return true; }
  [[nodiscard]] virtual double time(const Call&) const { return 0; }

  /// The keys that a query's document and mask must offer for this fused pass to pay.
  [[nodiscard]] virtual int fusion_break_even(const Call& call) const = 0;

  /// `out` and `dout` are the backward's inputs.
  virtual void launch(const Launcher& launcher, const Call& call, const PassParams& params,
                      const SelectPlan& select, const View& out, const View& dout) const = 0;

 protected:
  /// Fills in the fields that every family's Tiling has, and the program. Its file is in `folder`,
  /// and `fields` initialise FOVEAL_TILING there.
  void describe(const auto& tiling, const Target& target, DType dtype, const char* folder,
                std::initializer_list<int> fields) {
    pass = tiling.pass;
    dim = dq_columns = tiling.dim;
    dim_v = tiling.dim_v;
    block_rows = tiling.block_rows();
    tile_rows = tiling.tile_rows;
    describe_program(target, dtype, folder, fields);
  }

  [[nodiscard]] const char* kernel() const;

 private:
  void describe_program(const Target& target, DType dtype, const char* folder,
                        std::initializer_list<int> fields);
};

using Variants = std::vector<std::unique_ptr<Variant>>;

struct Family {
  Backend backend;
  const char* name;
  const char* needs;  ///< The GPUs that it runs on, for messages.
  /// What it compiles for on a GPU of that architecture, or none if it cannot run there.
  std::optional<Target> (*target_on)(const Target& architecture);
  /// A target for each of its sets of tile sizes.
  std::vector<Target> typical_targets;
  /// Its kernels for calls with these options, smallest head sizes first.
  Variants (*variants)(const Target& target, Options options, DType dtype);
  /// The kernels that write the Formats other than `rounded`, if any variant asks for those.
  const Helper* encoder = nullptr;
};

/// A family on one of its targets.
struct Platform {
  const Family& family;
  Target target;

  /// The pass's variant among those with the smallest head sizes that hold the call's, if any.
  [[nodiscard]] const Variant* find(Pass pass, const Call& call) const;
};

/// Options' fields in order, by the names that they have in code and in a variant's name.
inline constexpr std::array<std::pair<const char*, bool Options::*>, 11> kOptionFields{
    {{"softcap", &Options::softcap},
     {"alibi", &Options::alibi},
     {"dropout", &Options::dropout},
     {"bias", &Options::bias},
     {"bias32", &Options::bias32},
     {"ring", &Options::ring},
     {"fp8", &Options::fp8},
     {"decoded", &Options::decoded},
     {"raw", &Options::raw},
     {"mask", &Options::mask},
     {"select", &Options::select}}};

Options options_of(const Call& call);

}  // namespace foveal::gpu
