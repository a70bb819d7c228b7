#include "fibers.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#ifdef __x86_64__
// The library's switch makes a system call, and a matrix product takes millions of switches.
extern "C" void emulator_switch(void** from, void* to);
asm(R"(
  .text
  .globl emulator_switch
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");
#endif

namespace emulator {
namespace {

constexpr size_t kStackWords = size_t{16} << 10;
constexpr unsigned kReserved = 1024;  // of a block's memory, by the driver

class Context {
 public:
#ifdef __x86_64__
  void start(void** stack, void (*body)()) {
    stack[kStackWords - 2] = reinterpret_cast<void*>(body);
    pointer_ = static_cast<void*>(stack + kStackWords - 8);
  }
  void switch_to(const Context& other) { emulator_switch(&pointer_, other.pointer_); }

 private:
  void* pointer_ = nullptr;
#else
  void start(void** stack, void (*body)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = kStackWords * sizeof(void*);
    makecontext(&context_, body, 0);
  }
  void switch_to(const Context& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_{};
#endif
};

enum class State : uint8_t { kReady, kAtBarrier, kAtWarpCall, kDone };

struct Fiber {
  std::unique_ptr<void*[]> stack{new void*[kStackWords]};
  Context context;
  State state = State::kReady;
  void (*operation)(void* const*) = nullptr;
  void* brought = nullptr;
};

struct Grid {
  std::mutex mutex;
  std::vector<Fiber> fibers;
  Context scheduler;
  Position at{};
  bool backwards = false;
  bool poisoned = false;
  std::span<char> shared;
  void (*kernel)(void* const*) = nullptr;
  void* const* arguments = nullptr;
};

Grid& grid() {
  static Grid instance;
  return instance;
}

void wait_as(State state) {
  Fiber& fiber = grid().fibers[grid().at.thread];
  fiber.state = state;
  fiber.context.switch_to(grid().scheduler);
}

void run_thread() {
  grid().kernel(grid().arguments);
  wait_as(State::kDone);
}

const char* run_warp(unsigned first) {
  Grid& all = grid();
  Fiber* lanes = &all.fibers[first];
  for (;;) {
    for (unsigned i = 0; i < kWarp; ++i) {
      all.at.thread = first + (all.backwards ? kWarp - 1 - i : i);
      all.scheduler.switch_to(all.fibers[all.at.thread].context);
    }
    const auto calls = [](const Fiber& lane) { return lane.state == State::kAtWarpCall; };
    if (std::none_of(lanes, lanes + kWarp, calls)) return nullptr;
    std::array<void*, kWarp> brought{};
    for (int i = 0; i < kWarp; ++i) {
      if (!calls(lanes[i]) || lanes[i].operation != lanes[0].operation) {
        return "only part of a warp reached an operation that needs all of it";
      }
      brought.at(i) = lanes[i].brought;
    }
    lanes[0].operation(brought.data());
  }
}

const char* run_block(unsigned threads) {
  Grid& all = grid();
  for (unsigned i = 0; i < threads; ++i)
    all.fibers[i].context.start(all.fibers[i].stack.get(), run_thread);
  for (;;) {
    for (unsigned first = 0; first < threads; first += kWarp) {
      if (const char* error = run_warp(all.backwards ? threads - kWarp - first : first))
        return error;
    }
    const auto done = std::count_if(all.fibers.begin(), all.fibers.begin() + threads,
                                    [](const Fiber& fiber) { return fiber.state == State::kDone; });
    if (std::cmp_equal(done, threads)) return nullptr;
    if (done > 0) return "only part of a block reached a barrier";
  }
}

// Rounds to nearest, ties to even, and gives the magnitude's code in a 16-bit float.
unsigned short narrow(float value, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const int infinity = (2 * bias + 1) << fraction_bits;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7FFF;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
  const auto steps =
      static_cast<int>(std::rint(std::ldexp(std::abs(double{value}), fraction_bits - exponent)));
  return sign | std::min(((exponent + bias - 1) << fraction_bits) + steps, infinity);
}

}  // namespace

const char* run_grid(unsigned blocks, unsigned threads, void (*kernel)(void* const*),
                     void* const* arguments, unsigned shared_bytes) {
  if (blocks == 0 || threads == 0 || threads > 1024 || threads % kWarp != 0)
    return "a bad launch geometry";
  Grid& all = grid();
  const std::scoped_lock lock(all.mutex);
  all.fibers.resize(std::max<size_t>(all.fibers.size(), threads));
  all.kernel = kernel;
  all.arguments = arguments;
  const std::unique_ptr<void, decltype(&std::free)> given(std::aligned_alloc(1024, shared_bytes),
                                                          std::free);
  for (all.at.block = 0; all.at.block < blocks; ++all.at.block) {
    all.backwards = !all.backwards;
    all.poisoned = false;
    if (shared_bytes > 0) poison_shared(given.get(), shared_bytes);
    if (const char* error = run_block(threads)) return error;
  }
  return nullptr;
}

Position position() { return grid().at; }

void barrier() { wait_as(State::kAtBarrier); }

void across_warp(void (*operation)(void* const*), void* own) {
  Fiber& fiber = grid().fibers[grid().at.thread];
  fiber.operation = operation;
  fiber.brought = own;
  wait_as(State::kAtWarpCall);
}

void poison_shared(void* memory, unsigned long bytes) {
  if (!grid().poisoned) std::memset(memory, 0xFF, bytes);
  grid().poisoned = true;
  grid().shared = {static_cast<char*>(memory), bytes};
}

void* shared() { return grid().shared.data(); }

unsigned shared_address(const void* pointer) {
  return kReserved + (static_cast<const char*>(pointer) - grid().shared.data());
}

void* shared_at(unsigned address, unsigned long bytes) {
  const std::span<char> all = grid().shared;
  if (address < kReserved || address - kReserved + bytes > all.size() || address % bytes != 0)
    std::abort();
  return &all[address - kReserved];
}

float from_half(unsigned short code) {
  static const auto table = [] {
    std::vector<float> magnitudes(0x8000, NAN);
    for (int i = 0; i < 0x7C00; ++i) {
      magnitudes[i] =
          i < 0x400 ? std::ldexp(i, -24) : std::ldexp(0x400 + i % 0x400, i / 0x400 - 25);
    }
    magnitudes[0x7C00] = INFINITY;
    return magnitudes;
  }();
  return code < 0x8000 ? table[code] : -table[code - 0x8000];
}

unsigned short to_half(float value) { return narrow(value, 10); }
unsigned short to_brain(float value) { return narrow(value, 7); }

}  // namespace emulator

/// For the stand-in of `compile_shader`, which is in Python.
extern "C" const char* emulator_run(unsigned blocks, unsigned threads, void (*kernel)(void* const*),
                                    void* const* arguments) {
  return emulator::run_grid(blocks, threads, kernel, arguments);
}
