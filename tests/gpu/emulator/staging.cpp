// The PTX instructions that work on a block's own memory.
//
// Those that run in the background finish as late as they may. A copy also spoils its place as
// early as it may. So a missing wait shows, and so does a stage that is filled again too soon.
#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <utility>
#include <vector>

#include "fibers.h"
#include "ptx.h"

namespace ptx {
namespace {

using emulator::kWarp;
using emulator::shared_at;

/// One thread's unfinished work of one kind.
class Background {
 public:
  void start(std::function<void()> work) { open_.push_back(std::move(work)); }
  void commit() { groups_.push_back(std::exchange(open_, {})); }

  void wait(int latest) {
    for (; std::ssize(groups_) > latest; groups_.pop_front()) {
      for (const auto& work : groups_.front()) work();
    }
  }

 private:
  std::vector<std::function<void()>> open_;
  std::deque<std::vector<std::function<void()>>> groups_;
};

Background& copies() {
  static std::array<Background, 1024> all;
  return all.at(emulator::position().thread);
}

Background& products() {
  static std::array<Background, 1024> all;
  return all.at(emulator::position().thread);
}

struct Loading {
  Word row;
  std::array<Word, 4> words;
};

template <bool Transposed>
void load(void* const* lanes) {
  std::array<std::array<unsigned short, 8>, kWarp> rows{};
  for (int i = 0; i < kWarp; ++i) {
    std::memcpy(&rows.at(i), shared_at(static_cast<Loading*>(lanes[i])->row, 16), 16);
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int i) -> Word {
        const int row = lane / 4;
        const int column = lane % 4 * 2 + i;
        return Transposed ? rows.at(matrix * 8 + column).at(row)
                          : rows.at(matrix * 8 + row).at(column);
      };
      static_cast<Loading*>(lanes[lane])->words.at(matrix) = element(0) | element(1) << 16;
    }
  }
}

void load_matrices(void (*how)(void* const*), std::array<Word*, 4> d, Word row) {
  Loading own{row, {}};
  emulator::across_warp(how, &own);
  for (int i = 0; i < 4; ++i) *d.at(i) = own.words.at(i);
}

/// A thread's words of the left factor, and the two whole lines that its sums need.
struct Left {
  std::array<Word, 4> words;
  std::array<std::array<unsigned short, 16>, 2> lines;
};

void gather(void* const* lanes) {
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 32; ++i) {
      const int k = i % 16;
      const auto& holder = *static_cast<Left*>(lanes[lane / 4 * 4 + k % 8 / 2]);
      static_cast<Left*>(lanes[lane])->lines.at(i / 16).at(k) =
          holder.words.at(i / 16 + k / 8 * 2) >> k % 2 * 16;
    }
  }
}

// Only the 128-byte swizzle is emulated.
unsigned short right_element(unsigned long long descriptor, bool transposed, int n, int k) {
  const auto field = [&](int shift) {
    return static_cast<Word>(descriptor >> shift & 0x3FFF) * 16;
  };
  if (descriptor >> 46 != 1 << 16) std::abort();
  const Word place =
      field(0) + (transposed ? n / 64 * field(16) + k / 8 * field(32) + k % 8 * 128 + n % 64 * 2
                             : n / 8 * field(32) + n % 8 * 128 + k * 2);
  return *static_cast<const unsigned short*>(shared_at(place ^ (place >> 7 & 7) << 4, 2));
}

float from_brain(unsigned short code) { return emulator::cast_bits<float>(Word{code} << 16); }

void start_product(float (*widen)(unsigned short), const Sums& d, Left left, unsigned long long b,
                   bool unscaled, bool transposed) {
  if (!unscaled) std::abort();
  emulator::across_warp(gather, &left);
  const int first = static_cast<int>(emulator::position().thread) % 4 * 2;
  products().start([=] {
    for (int i = 0; i < d.count; ++i) {
      for (int k = 0; k < 16; ++k) {
        *d.at[i] += widen(left.lines.at(i / 2 % 2).at(k)) *
                    widen(right_element(b, transposed, i / 4 * 8 + first + i % 2, k));
      }
    }
  });
}

}  // namespace

void start_copy(Word to, const unsigned char* sixteen_bytes) {
  std::array<unsigned char, 16> bytes{};
  std::memcpy(bytes.data(), sixteen_bytes, bytes.size());
  void* place = std::memset(shared_at(to, bytes.size()), 0xFF, bytes.size());
  copies().start([=] { std::memcpy(place, bytes.data(), bytes.size()); });
}

void cp_async_commit_group() { copies().commit(); }
void cp_async_wait_group(int latest) { copies().wait(latest); }

void ldmatrix_sync_aligned_m8n8_x4_shared_b16(Word& d0, Word& d1, Word& d2, Word& d3, Word row) {
  load_matrices(load<false>, {&d0, &d1, &d2, &d3}, row);
}

void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(Word& d0, Word& d1, Word& d2, Word& d3,
                                                    Word row) {
  load_matrices(load<true>, {&d0, &d1, &d2, &d3}, row);
}

void wgmma_mma_async_f32_f16_f16(const Sums& d, Word a0, Word a1, Word a2, Word a3,
                                 unsigned long long b, int scale_d, int scale_a, int scale_b,
                                 int transpose_b) {
  start_product(emulator::from_half, d, {{a0, a1, a2, a3}, {}}, b,
                scale_d == 1 && scale_a == 1 && scale_b == 1, transpose_b != 0);
}

void wgmma_mma_async_f32_bf16_bf16(const Sums& d, Word a0, Word a1, Word a2, Word a3,
                                   unsigned long long b, int scale_d, int scale_a, int scale_b,
                                   int transpose_b) {
  start_product(from_brain, d, {{a0, a1, a2, a3}, {}}, b,
                scale_d == 1 && scale_a == 1 && scale_b == 1, transpose_b != 0);
}

void wgmma_commit_group_sync_aligned() { products().commit(); }
void wgmma_wait_group_sync_aligned(int latest) { products().wait(latest); }

}  // namespace ptx
