#include "gpu/indexer/launch.h"

#include "gpu/indexer/params.h"
#include "gpu/jit/launcher.h"
#include "gpu/runtime/workspace.h"

namespace foveal::gpu {
namespace {

/// The kernels for heads up to some size.
struct Programs {
  int dim;
  Helper top_keys;
  Helper lists;
};

constexpr std::array<Programs, 2> kPrograms{
    {{128,
      {"top_keys", "gpu/indexer/top_keys.cu", true, "-select", "-DFOVEAL_DIM=128"},
      {"key_lists", "gpu/indexer/lists.cu", true, "-select", "-DFOVEAL_DIM=128"}},
     {256,
      {"wide_top_keys", "gpu/indexer/top_keys.cu", true, "-select", "-DFOVEAL_DIM=256"},
      {"wide_key_lists", "gpu/indexer/lists.cu", true, "-select", "-DFOVEAL_DIM=256"}}}};

/// The target walks over any number of columns.
const Programs& programs_for(const Indexing& indexing) {
  const bool wide = indexing.shape.dim > kPrograms.front().dim;
  return kPrograms.at(wide && indexing.pass != IndexerPass::selected_weights ? 1 : 0);
}

/// For a chunk's scores. Only one group's may take more.
constexpr i64 kChunkBytes = 384 << 20;

Grid grid_of(const portable::Tiling& tiling, const Target& target, i64 blocks) {
  return {blocks, tiling.waves * target.lanes(), portable::Layout(tiling, {}).bytes};
}

class TopKeys {
 public:
  TopKeys(const Indexing& indexing, Workspace& workspace) : params_{indexing, nullptr, 0, 0} {
    const Shape& shape = indexing.shape;
    const int tile = score_tiling(programs_for(indexing).dim).block_rows();
    tiles_ = greater(ceil_div(shape.k_rows >> indexing.key_shift, tile), 1);
    params_.pitch = tiles_ * tile;
    groups_ =
        indexing.count > 0 ? i64{shape.batch} * indexing.lists * params_.groups_per_line() : 0;
    const i64 per_group = i64{kScoreQueries} * params_.pitch;
    chunk_ = lesser(groups_, greater<i64>(kChunkBytes / i64{sizeof(u32)} / per_group, 1));
    params_.ranks = workspace.take<u32>(chunk_ * per_group);
  }

  void launch(const Launcher& launcher, const Target& target) {
    const Programs& programs = programs_for(params_);
    for (; params_.first_group < groups_; params_.first_group += chunk_) {
      const i64 groups = lesser(chunk_, groups_ - params_.first_group);
      launcher.launch(programs.top_keys, "foveal_score_keys",
                      grid_of(score_tiling(programs.dim), target, groups * tiles_), &params_);
      launcher.launch(programs.top_keys, "foveal_choose_keys",
                      {groups * kScoreQueries, kChooseThreads}, &params_);
    }
  }

 private:
  TopKeysParams params_;
  int tiles_;
  i64 groups_;
  i64 chunk_;
};

class Lists {
 public:
  Lists(const Call& call, const Indexing& indexing, Workspace& workspace)
      : params_{indexing, static_cast<float>(call.scale), nullptr, nullptr} {
    const Shape& shape = indexing.shape;
    key_elements_ = i64{shape.batch} * shape.k_rows * shape.kv_heads * shape.dim;
    if (indexing.pass != IndexerPass::backward || !call.deterministic || key_elements_ == 0) return;
    params_.exact_sums = workspace.take<u64>(key_elements_);
    params_.largest = workspace.take<u32>(3);
  }

  void launch(const Launcher& launcher, const Target& target) const {
    const Programs& programs = programs_for(params_);
    const auto run = [&](const char* kernel, Grid grid) {
      launcher.launch(programs.lists, kernel, grid, &params_);
    };
    const i64 lists = i64{params_.shape.batch} * params_.lists * params_.shape.q_rows;
    const Grid by_list = grid_of(list_tiling(programs.dim), target, lists);
    if (params_.pass == IndexerPass::selected_weights)
      return run("foveal_selected_weights", by_list);
    const Grid by_element{ceil_div<i64>(key_elements_, kSweepThreads), kSweepThreads};
    const bool exact = params_.exact_sums != nullptr;
    run("foveal_clear_key_sums", by_element);
    if (exact) run("foveal_bound_key_sums", {lists, kSweepThreads});
    run("foveal_indexer_gradient", by_list);
    if (exact) run("foveal_convert_key_sums", by_element);
  }

 private:
  ListParams params_;
  i64 key_elements_;
};

void with_pass(const Call& call, const Indexing& indexing, Workspace& workspace, const auto& use) {
  if (indexing.pass == IndexerPass::top_keys) return use(TopKeys(indexing, workspace));
  use(Lists(call, indexing, workspace));
}

}  // namespace

std::vector<const Helper*> indexer_helpers(const Target& target) {
  std::vector<const Helper*> helpers;
  for (const Programs& programs : kPrograms) {
    if (programs.dim > largest_indexer_head(target.vendor == Vendor::amd)) continue;
    helpers.push_back(&programs.top_keys);
    helpers.push_back(&programs.lists);
  }
  return helpers;
}

std::size_t workspace_bytes(const Call& call, const Indexing& indexing) {
  if (indexing.pass == IndexerPass::selected_weights) return 0;
  Workspace workspace;
  with_pass(call, indexing, workspace, [](const auto&) {});
  return workspace.bytes();
}

void run(const Call& call, const Indexing& indexing, const Resources& resources,
         const Target& target) {
  const Launcher launcher(call, target, resources.stream);
  Workspace workspace(resources.workspace);
  with_pass(call, indexing, workspace, [&](auto pass) { pass.launch(launcher, target); });
}

}  // namespace foveal::gpu
