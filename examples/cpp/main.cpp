// Causal attention over two packed documents, on the CPU. All scores are equal, so each output is
// the mean of its document's values so far: it prints "1 1.5 2 4 4.5".
#include <foveal/attention.h>

#include <cstddef>
#include <cstdint>
#include <iostream>
#include <vector>

int main() {
  constexpr std::int64_t kTokens = 5;
  std::vector<float> q(kTokens);
  std::vector<float> k(kTokens);
  std::vector<float> v{1, 2, 3, 4, 5};
  std::vector<float> out(kTokens);
  std::vector<float> lse(kTokens);
  std::vector<std::int32_t> offsets{0, 3, kTokens};

  // [tokens, heads, head size], with one head of size one. lse lacks the last axis.
  const auto view = [](std::vector<float>& values, int rank = 3) {
    return foveal::Tensor{
        .data = values.data(), .rank = rank, .shape = {kTokens, 1, 1}, .strides = {1, 1, 1}};
  };
  const foveal::Documents documents{.cu_seqlens = {.data = offsets.data(),
                                                   .dtype = foveal::DType::int32,
                                                   .rank = 1,
                                                   .shape = {3},
                                                   .strides = {1}}};
  const foveal::Problem problem{.q = view(q),
                                .k = view(k),
                                .v = view(v),
                                .query_documents = documents,
                                .key_documents = documents,
                                .visibility = {.causal = true}};

  std::vector<std::byte> workspace(foveal::forward_workspace_bytes(problem));
  foveal::forward(problem, {.out = view(out), .lse = view(lse, 2)},
                  {.workspace = workspace.data(), .workspace_bytes = workspace.size()});
  for (const float& value : out) std::cout << value << (&value == &out.back() ? '\n' : ' ');
}
