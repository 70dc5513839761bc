#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include "machine.h"

#include <ucontext.h>

#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

namespace emulation {
namespace {

constexpr unsigned kLanes = 64;
constexpr std::size_t kStackBytes = 256 << 10;

enum class State { ready, exchanging, at_barrier, done };

/// What a lane shows to the others of its wave.
struct Offer {
  bool made = false;
  unsigned word = 0;
  const void* address = nullptr;
  std::array<float, 8> a{};
  std::array<float, 4> b{};
};
using Offers = std::array<Offer, kLanes>;
using Matrix = std::array<std::array<float, 16>, 16>;

struct Copy {
  void* target;
  const void* source;
  std::size_t bytes;
};

struct Fibre {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  std::jmp_buf context{};
  State state = State::done;
  std::vector<Copy> copies;
};

struct Machine {
  Launch launch{};
  unsigned launches = 0;
  Place place{};
  std::deque<Fibre> fibres;
  std::jmp_buf scheduler{};
  Offers pending, shown;
  std::array<std::optional<Matrix>, 2> products;  ///< Of `shown`, for each half of the wave.
} machine;

void require(bool condition, const char* otherwise) {
  if (condition) return;
  std::fprintf(stderr, "emulation: %s\n", otherwise);
  std::abort();
}

Fibre& running() { return machine.fibres[machine.place.thread]; }

void pause(State state) {
  running().state = state;
  if (_setjmp(running().context) == 0) _longjmp(machine.scheduler, 1);
}

void resume(unsigned thread) {
  machine.place.thread = thread;
  if (_setjmp(machine.scheduler) == 0) _longjmp(running().context, 1);
}

void live() {
  while (true) {
    pause(State::done);
    machine.launch.kernel(machine.launch.params);
    require(running().copies.empty(), "a thread ended before its copies");
  }
}

void add_fibre() {
  machine.place.thread = static_cast<unsigned>(machine.fibres.size());
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {machine.fibres.emplace_back().stack.get(), 0, kStackBytes};
  makecontext(&start, live, 0);
  if (_setjmp(machine.scheduler) == 0) setcontext(&start);
}

void show_offers() {
  machine.shown = machine.pending;
  for (Offer& offer : machine.pending) offer.made = false;
  for (auto& product : machine.products) product.reset();
}

/// Until each lane is at a barrier or has ended. Returns whether any is at a barrier.
bool run_wave(unsigned first, unsigned end) {
  bool waits = false;
  for (bool exchanges = true; exchanges; show_offers()) {
    exchanges = false;
    for (unsigned thread = first; thread < end; ++thread) {
      State& state = machine.fibres[thread].state;
      if (state == State::ready || state == State::exchanging) resume(thread);
      exchanges |= state == State::exchanging;
      waits |= state == State::at_barrier;
    }
  }
  return waits;
}

void run_block(bool backwards) {
  const unsigned threads = machine.launch.threads;
  machine.launch.spoil_shared_memory();
  for (unsigned thread = 0; thread < threads; ++thread) machine.fibres[thread].state = State::ready;
  for (bool waits = true; waits;) {
    waits = false;
    for (unsigned done = 0; done < threads; done += kLanes) {
      const unsigned first = backwards ? threads - kLanes - done : done;
      waits |= run_wave(first, first + kLanes);
    }
    for (unsigned thread = 0; thread < threads; ++thread) {
      State& state = machine.fibres[thread].state;
      if (state == State::at_barrier) state = State::ready;
    }
  }
}

unsigned lane() { return machine.place.thread % kLanes; }

void exchange(Offer offer) {
  offer.made = true;
  machine.pending[lane()] = offer;
  pause(State::exchanging);
}

const Offer& offer_of(unsigned other) {
  require(machine.shown[other].made, "a lane read from one that took no part");
  return machine.shown[other];
}

/// Within the running thread's half of the wave.
const Offer& offer_in_warp(unsigned other) { return offer_of(lane() / 32 * 32 + other); }

/// A times B, whose elements the lanes have offered. The first lane that asks multiplies for all.
template <unsigned kColumns>
const Matrix& product_of(unsigned half, auto a, auto b) {
  std::optional<Matrix>& product = machine.products[half];
  if (product) return *product;
  Matrix right;
  for (unsigned k = 0; k < 16; ++k) {
    for (unsigned j = 0; j < kColumns; ++j) right[k][j] = b(k, j);
  }
  Matrix& result = product.emplace();
  for (unsigned i = 0; i < 16; ++i) {
    std::array<float, 16> row{};
    for (unsigned k = 0; k < 16; ++k) {
      const float left = a(i, k);
      for (unsigned j = 0; j < kColumns; ++j) row[j] += left * right[k][j];
    }
    result[i] = row;
  }
  return result;
}

}  // namespace

void run(const Launch& launch) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  require(launch.threads % kLanes == 0 && launch.threads <= 1024, "a block has a bad size");
  while (machine.fibres.size() < launch.threads) add_fibre();
  machine.launch = launch;
  ++machine.launches;
  for (unsigned block = 0; block < launch.blocks; ++block) {
    machine.place = {0, block, launch.threads, launch.blocks};
    run_block((block + machine.launches) % 2 == 1);
  }
}

Place place() { return machine.place; }

void barrier() { pause(State::at_barrier); }

unsigned read_lane(unsigned value, unsigned other) {
  exchange({.word = value});
  return offer_of(other).word;
}

unsigned long long ballot(bool vote) {
  exchange({.word = vote ? 1U : 0U});
  unsigned long long votes = 0;
  for (unsigned i = 0; i < kLanes; ++i) {
    if (machine.shown[i].made && machine.shown[i].word == 1) votes |= 1ULL << i;
  }
  return votes;
}

// AMD's layout, as its Matrix Instruction Calculator gives it for CDNA 2 and 3:
//   A[i][k] is value k % 4 of lane 16 * (k / 4) + i,
//   B[k][j] is value k % 4 of lane 16 * (k / 4) + j,
//   D[i][j] is value i % 4 of lane 16 * (i / 4) + j.
void mfma(const float* a, const float* b, float* acc) {
  exchange({.a = {a[0], a[1], a[2], a[3]}, .b = {b[0], b[1], b[2], b[3]}});
  const Matrix& d = product_of<16>(
      0, [](unsigned i, unsigned k) { return offer_of(16 * (k / 4) + i).a[k % 4]; },
      [](unsigned k, unsigned j) { return offer_of(16 * (k / 4) + j).b[k % 4]; });
  for (unsigned value = 0; value < 4; ++value) {
    acc[value] += d[lane() / 16 * 4 + value][lane() % 16];
  }
}

// NVIDIA's layout, from the PTX manual:
//   A[i][k] is value 4 * (k / 8) + 2 * (i / 8) + k % 2 of lane 4 * (i % 8) + k % 8 / 2,
//   B[k][j] is value 2 * (k / 8) + k % 2 of lane 4 * j + k % 8 / 2,
//   D[i][j] is value 2 * (i / 8) + j % 2 of lane 4 * (i % 8) + j / 2.
void mma(const float* a, const float* b, float* acc) {
  exchange({.a = {a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]}, .b = {b[0], b[1], b[2], b[3]}});
  const Matrix& d = product_of<8>(
      lane() / 32,
      [](unsigned i, unsigned k) {
        return offer_in_warp(4 * (i % 8) + k % 8 / 2).a[4 * (k / 8) + 2 * (i / 8) + k % 2];
      },
      [](unsigned k, unsigned j) {
        return offer_in_warp(4 * j + k % 8 / 2).b[2 * (k / 8) + k % 2];
      });
  for (unsigned value = 0; value < 4; ++value) {
    acc[value] += d[lane() % 32 / 4 + value / 2 * 8][lane() % 4 * 2 + value % 2];
  }
}

// Lane 8m + r names row r of matrix m. Lane 4r + t receives columns 2t and 2t + 1 of each row r.
void load_matrices(const void* row, bool transposed, unsigned* words) {
  require(reinterpret_cast<std::size_t>(row) % 16 == 0, "ldmatrix got an unaligned row");
  exchange({.address = row});
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](unsigned r, unsigned column) -> unsigned {
      if (transposed) std::swap(r, column);
      return static_cast<const unsigned short*>(offer_in_warp(8 * matrix + r).address)[column];
    };
    const unsigned r = lane() % 32 / 4;
    words[matrix] = at(r, lane() % 4 * 2) | at(r, lane() % 4 * 2 + 1) << 16;
  }
}

void start_copy(void* target, const void* source, int bytes, bool real) {
  const Copy copy{target, real ? source : nullptr, static_cast<std::size_t>(bytes)};
  const auto addresses =
      reinterpret_cast<std::size_t>(target) | reinterpret_cast<std::size_t>(source);
  require(addresses % copy.bytes == 0, "cp.async got an unaligned address");
  std::memset(target, 0xff, copy.bytes);
  running().copies.push_back(copy);
}

void finish_copies() {
  constexpr std::array<char, 16> kZeros{};
  for (const Copy& copy : running().copies) {
    std::memcpy(copy.target, copy.source != nullptr ? copy.source : kZeros.data(), copy.bytes);
  }
  running().copies.clear();
}

}  // namespace emulation
