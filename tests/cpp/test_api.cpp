// The public C++ API, end to end on the CPU.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <array>
#include <functional>
#include <stdexcept>
#include <thread>

#include "foveal/attention.h"
#include "reference.h"

namespace foveal::test {
namespace {

Tensor indices(const std::vector<i64>& values) {
  if (values.empty()) return {};
  return {const_cast<i64*>(values.data()), DType::int64, {}, 1, {std::ssize(values)}, {1}};
}

Documents documents(const Side& side, bool packed, int batch) {
  Tensor ids = indices(side.segment_ids);
  if (ids.given() && !packed) {
    const i64 rows = ids.shape[0] / batch;
    ids = {ids.data, ids.dtype, {}, 2, {batch, rows}, {rows, 1}};
  }
  return {indices(side.cu_seqlens), indices(side.seqlens), ids};
}

/// The arguments for a case. A batch of one is passed packed.
struct Arguments {
  Arguments(const Case& test, Tensors& tensors) {
    const bool packed = test.shape.batch == 1;
    const auto rows = [&](Array& array) { return array.tensor(packed ? 1 : 0, 4); };
    const auto per_query = [&](Array& array) { return array.tensor(packed ? 1 : 0, 3); };
    const auto per_head = [&](Array& array) { return array.tensor(2, 3); };
    problem = {.q = rows(tensors.q),
               .k = rows(tensors.k),
               .v = rows(tensors.v),
               .query_documents = documents(test.queries, packed, test.shape.batch),
               .key_documents = documents(test.key_side(), packed, test.shape.batch),
               .visibility = test.visibility,
               .scale = test.scale,
               .softcap = test.softcap > 0 ? std::optional(test.softcap) : std::nullopt,
               .sink = test.sink ? per_head(tensors.sink) : Tensor{},
               .raw_max_logit = test.raw_max_logit};
    results = {rows(tensors.out), per_query(tensors.lse), per_head(tensors.max_logit)};
    gradients = {.dout = rows(tensors.dout),
                 .dlse = test.dlse ? per_query(tensors.dlse) : Tensor{},
                 .dq = rows(tensors.dq),
                 .dk = rows(tensors.dk),
                 .dv = rows(tensors.dv),
                 .dsink = test.sink ? per_head(tensors.dsink) : Tensor{}};
    workspace.assign(std::max(forward_workspace_bytes(problem), backward_workspace_bytes(problem)),
                     std::byte{0xff});
    resources = {workspace.data(), workspace.size(), nullptr, 2};
  }

  void run() const {
    forward(problem, results, resources);
    backward(problem, results, gradients, resources);
  }

  Problem problem;
  Results results;
  Gradients gradients;
  std::vector<std::byte> workspace;
  Resources resources;
};

void expect_both_passes(const Case& test, const Tensors& tensors) {
  const Reference reference(test, tensors);
  reference.expect_forward(tensors);
  reference.expect_backward(tensors);
}

TEST(Api, OneTokenWithASink) {
  const Case test{.shape = {1, 1, 1, 1, 1, 1, 1}, .sink = 0};
  Tensors tensors(test, DType::float64);
  for (Array* array : {&tensors.q, &tensors.k, &tensors.dout}) array->set({}, 1);
  tensors.v.set({}, 2);
  Arguments arguments(test, tensors);
  arguments.problem.scale.reset();
  arguments.results.max_logit = {};
  arguments.run();
  EXPECT_NEAR(tensors.out.get({}), 1.46211716, 1e-8);
  EXPECT_NEAR(tensors.dq.get({}), 0.39322387, 1e-8);
  EXPECT_NEAR(tensors.dk.get({}), 0.39322387, 1e-8);
  EXPECT_NEAR(tensors.dv.get({}), 0.73105858, 1e-8);
  EXPECT_NEAR(tensors.dsink.get({}), -0.39322387, 1e-8);
}

TEST(Api, ValuesInKeysHaveOneGradient) {
  const Case test{.shape = {2, 30, 41, 4, 1, 24, 16}, .visibility = {.causal = true}, .sink = 0};
  Tensors apart(test, DType::float64);
  Tensors joined = apart;
  Arguments with_v(test, apart);
  with_v.problem.v = with_v.problem.k;
  with_v.problem.v.shape[3] = test.shape.dim_v;
  with_v.run();
  Arguments without_v(test, joined);
  without_v.problem.v = without_v.gradients.dv = {};
  without_v.problem.value_dim = test.shape.dim_v;
  without_v.run();
  EXPECT_TRUE(joined.out.bytes() == apart.out.bytes());
  for (int column = 0; column < test.shape.dim; ++column) {
    const double dv = column < test.shape.dim_v ? apart.dv.get({.column = column}) : 0;
    EXPECT_NEAR(joined.dk.get({.column = column}), apart.dk.get({.column = column}) + dv, 1e-12);
  }
}

TEST(Api, EveryOptionReachesTheKernels) {
  const std::vector<Case> table{
      {.name = "packed",
       .shape = {1, 90, 120, 4, 2, 24, 16},
       .queries = {.cu_seqlens = {2, 50, 50, 88}, .seqlens = {45, 0, 38}},
       .keys = Side{.cu_seqlens = {0, 70, 75, 120}},
       .visibility = {.causal = true, .window_left = 9, .keep_first = 2},
       .sink = 1,
       .dlse = true},
      {.name = "raw", .shape = {1, 40, 40, 2, 1, 8, 8}, .softcap = 0.5, .raw_max_logit = true},
      {.name = "batched",
       .shape = {3, 30, 41, 2, 1, 8, 8},
       .queries = {.seqlens = {30, 0, 11}},
       .keys = Side{.seqlens = {41, 5, 20}},
       .visibility = {.window_right = 3, .chunk = 8, .align = Align::start},
       .layout = Layout::heads_first},
      {.name = "segment ids",
       .shape = {2, 5, 5, 2, 2, 8, 8},
       .queries = {.segment_ids = {3, 3, 0, 1, 1, 0, 1, 1, 1, 3}},
       .dlse = true,
       .layout = Layout::broadcast},
      {.name = "no tokens", .shape = {1, 0, 0, 2, 1, 8, 8}, .sink = 0},
  };
  for (const Case& test : table) {
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      SCOPED_TRACE(test.name);
      Tensors tensors(test, dtype);
      Arguments(test, tensors).run();
      expect_both_passes(test, tensors);
    }
  }
}

TEST(Api, CallsMayOverlap) {
  const Case test{.shape = {2, 200, 200, 2, 1, 16, 16}, .sink = 0};
  std::vector<Tensors> copies(3, Tensors(test, DType::bfloat16));
  std::vector<std::thread> callers;
  callers.reserve(copies.size());
  for (Tensors& tensors : copies) callers.emplace_back([&] { Arguments(test, tensors).run(); });
  for (std::thread& caller : callers) caller.join();
  for (const Tensors& tensors : copies) expect_both_passes(test, tensors);
}

TEST(Api, OffsetsPass32Bits) {
  // Rows 2^30 elements apart, in address space of which only their own pages are ever touched.
  constexpr i64 kRows = 5;
  constexpr i64 kRowStride = 1LL << 30;
  constexpr std::size_t kBytes = kRows * kRowStride * sizeof(float);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);

  const Case test{.shape = {1, kRows, kRows, 1, 1, 8, 8}, .dlse = true};
  Tensors tensors(test, DType::float32);
  Arguments near(test, tensors);
  const auto all = [](Arguments& a) {
    return std::array{&a.problem.q,    &a.problem.k,      &a.problem.v,      &a.results.out,
                      &a.results.lse,  &a.gradients.dout, &a.gradients.dlse, &a.gradients.dq,
                      &a.gradients.dk, &a.gradients.dv};
  };
  const auto copy_rows = [&](Arguments& from, Arguments& to) {
    for (std::size_t i = 0; i < all(from).size(); ++i) {
      const auto row = [&](Arguments& a, i64 index) {
        return static_cast<float*>(all(a)[i]->data) + index * all(a)[i]->strides[0];
      };
      for (i64 r = 0; r < kRows; ++r)
        std::copy_n(row(from, r), all(near)[i]->strides[0], row(to, r));
    }
  };
  Arguments far(test, tensors);
  auto* next = static_cast<float*>(memory);
  for (Tensor* tensor : all(far)) {
    tensor->data = next;
    tensor->strides[0] = kRowStride;
    next += test.shape.dim;
  }
  copy_rows(near, far);
  far.run();
  copy_rows(far, near);
  munmap(memory, kBytes);
  expect_both_passes(test, tensors);
}

TEST(Api, ABadArgumentIsNamed) {
  const std::vector<std::pair<std::string, std::function<void(Arguments&)>>> table{
      {"q ", [](Arguments& a) { a.problem.q = {}; }},
      {"k ", [](Arguments& a) { a.problem.k.dtype = DType::float32; }},
      {"v ", [](Arguments& a) { a.problem.v.data = nullptr; }},
      {"value_dim ", [](Arguments& a) { a.problem.value_dim = 8; }},
      {"dv ", [](Arguments& a) { a.problem.v = {}; }},
      {"scale ", [](Arguments& a) { a.problem.scale = -1; }},
      {"chunk ", [](Arguments& a) { a.problem.visibility.chunk = 0; }},
      {"out ", [](Arguments& a) { ++a.results.out.shape[0]; }},
      {"lse ", [](Arguments& a) { a.results.lse.dtype = DType::bfloat16; }},
      {"dk ", [](Arguments& a) { a.gradients.dk.strides[0] = 0; }},
      {"dsink ", [](Arguments& a) { a.problem.sink = {}; }},
      {"workspace_bytes ", [](Arguments& a) { --a.resources.workspace_bytes; }},
      {"threads ", [](Arguments& a) { a.resources.threads = -1; }},
  };
  const Case test{.shape = {1, 6, 6, 2, 1, 8, 8}, .sink = 0};
  for (const auto& [name, spoil] : table) {
    Tensors tensors(test, DType::bfloat16);
    Arguments arguments(test, tensors);
    spoil(arguments);
    try {
      arguments.run();
      ADD_FAILURE() << "accepted a bad " << name;
    } catch (const std::invalid_argument& error) {
      EXPECT_TRUE(std::string(error.what()).starts_with(name)) << error.what();
    }
  }
}

}  // namespace
}  // namespace foveal::test
