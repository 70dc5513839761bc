#include "cpu/threads.h"

#include <cstdint>
#include <exception>
#include <mutex>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace foveal::cpu {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kFlushBits = 0x8040;  // Flush-to-zero and denormals-are-zero.
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushBits = 1 << 24;  // FPCR.FZ.
std::uint64_t float_mode() {
  std::uint64_t mode = 0;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr std::uint64_t kFlushBits = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t /*mode*/) {}
#endif

}  // namespace

void run_on_threads(int threads, const std::function<void()>& body) {
  std::exception_ptr failure;
  std::mutex failure_mutex;
  const auto run = [&] {
    // Peaked attention is full of tiny weights, and many processors take a hundred times longer
    // over a subnormal product. The threads are the caller's too, so their mode is put back.
    const std::uint64_t mode = float_mode();
    set_float_mode(mode | kFlushBits);
    try {
      body();
    } catch (...) {
      const std::lock_guard lock(failure_mutex);
      failure = std::current_exception();
    }
    set_float_mode(mode);
  };

  if (threads > 0) {
#pragma omp parallel num_threads(threads)
    run();
  } else {
#pragma omp parallel
    run();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace foveal::cpu
