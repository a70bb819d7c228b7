// Intel's AMX, which changes only the `fast` kernels for many rows. A span of expanded levels is
// already laid out as its second operand. Its integer sums are exact, and the float step is the
// usual one, so results have the same bits as VNNI's.
#include "cpu/isa/amx.h"

#ifdef PACKMUL_HAS_AMX

#include "cpu/isa/x86.h"

PACKMUL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl")

#include "cpu/isa/avx512.h"

namespace packmul::detail::cpu {
namespace {

struct Amx : Avx512Base<Amx> {};

constexpr int kTileRows = 16;
using Dots = std::array<FloatLine, kTileRows>;  // which hold int32s

#ifdef PACKMUL_EMULATE_AVX512
using emulated::Tiles;
#else
/// Two sets of registers, so that one can be stored while the other multiplies. Each has the dot
/// products in tile `Set`, activations in `2 + Set` and levels in `4 + Set`. The intrinsics take no
/// template parameters, and GCC 12's do not say what memory they read.
template <int Span>
class Tiles {
 public:
  PACKMUL_INLINE Tiles() {
    static constexpr Shapes kShapes{
        {1},
        {kLineBytes, kLineBytes, Span, Span, kLineBytes, kLineBytes},
        {kTileRows, kTileRows, kTileRows, kTileRows, Span / kQuad, Span / kQuad}};
    asm volatile("sttilecfg %0" : "=m"(earlier_));
    asm volatile("ldtilecfg %0" ::"m"(kShapes) : "memory");
  }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;
  // ggml sets its shapes once for each thread. Unreleased tiles are saved at every switch of
  // threads.
  PACKMUL_INLINE ~Tiles() {
    asm volatile("tilerelease" ::: "memory");
    if (earlier_.palette[0] != 0) asm volatile("ldtilecfg %0" ::"m"(earlier_));
  }

  template <int Set>
  PACKMUL_INLINE void multiply(const std::byte* x, int64_t stride, const std::byte* levels) {
    asm volatile(
        "tilezero %%tmm%c[dots]\n\t"
        "tileloadd (%[x],%[stride],1), %%tmm%c[a]\n\t"
        "tileloadd (%[levels],%[line],1), %%tmm%c[b]\n\t"
        "tdpbsud %%tmm%c[b], %%tmm%c[a], %%tmm%c[dots]" ::[dots] "i"(Set),
        [a] "i"(2 + Set), [b] "i"(4 + Set), [x] "r"(x), [stride] "r"(stride), [levels] "r"(levels),
        [line] "r"(int64_t{kLineBytes}));
  }

  template <int Set>
  PACKMUL_INLINE void store(Dots& to) {
    asm volatile("tilestored %%tmm%c[dots], (%[to],%[line],1)"
                 : "=m"(to)
                 : [dots] "i"(Set), [to] "r"(&to), [line] "r"(int64_t{kLineBytes}));
  }

 private:
  struct alignas(kCacheLine) Shapes {
    std::array<uint8_t, 16> palette;
    std::array<uint16_t, 16> bytes;
    std::array<uint8_t, 16> rows;
  };

  Shapes earlier_;
};
#endif

PACKMUL_INLINE void add_dots(const Dots& dots, const SpanScales& scales, const std::byte* x,
                             int64_t stride, Sums<Amx, kTileRows>& sums) {
  constexpr int kAhead = 5 * kCacheLine;  // measured on Emerald Rapids
  PACKMUL_UNROLLED for (int row = 0; row < kTileRows; ++row, x += stride) {
    asm("" : "+r"(x));  // or the compiler keeps a pointer for each row, and spills them
    __builtin_prefetch(x + kAhead);
    add_scaled<Amx>(load_vector<Amx::I32>(dots.data(), row), scales, 0,
                    *reinterpret_cast<const SpanHeader*>(x), sums.at[row][0]);
  }
}

// While one span is scaled, the next is stored and the one after that is multiplied.
template <int Span>
[[gnu::noinline]] void multiply_rows(Tiles<Span>& tiles, const Weights& weights, const std::byte* x,
                                     int64_t stride, FloatLine* lines) {
  constexpr int64_t kRounded = rounded_bytes(Span, Span);
  const int64_t spans = weights.depth / Span;
  const std::byte* levels = weights.lines;
  const SpanScales* scales = weights.scales;
  Sums<Amx, kTileRows> sums(lines);
  std::array<Dots, 2> dots;
  for (int64_t pair = 0; pair < spans + 2; pair += 2) {
    unroll<2>([&](auto set) PACKMUL_INLINE_LAMBDA {
      const int64_t span = pair + set;
      if (span < spans) {
        tiles.template multiply<set>(x + span * kRounded + sizeof(SpanHeader), stride,
                                     levels + span * Span * kLanes);
      }
      if (span >= 1 && span <= spans) tiles.template store<1 - set>(dots[1 - set]);
      if (span >= 2 && span < spans + 2) {
        add_dots(dots[set], scales[span - 2], x + (span - 2) * kRounded, stride, sums);
      }
    });
  }
  sums.store(lines);
}

template <int Span>
void multiply_tiles(const Weights& weights, const Rows& x, FloatLine* lines) {
  const int64_t whole = x.count / kTileRows * kTileRows;
  if (whole > 0) {
    Tiles<Span> tiles;
    for (int64_t row = 0; row < whole; row += kTileRows) {
      multiply_rows(tiles, weights, x.data + row * x.stride, x.stride, lines + row);
    }
  }
  // VNNI has one such kernel for all decoders.
  Multiply* for_the_rest = avx512_vnni_kernels().fast.front().tile[span_index(Span)];
  for_the_rest(weights, {x.data + whole * x.stride, x.stride, x.count - whole}, lines + whole);
}

}  // namespace
}  // namespace packmul::detail::cpu

PACKMUL_END_TARGET

const packmul::detail::cpu::Kernels& packmul::detail::cpu::amx_kernels() {
  static const Kernels kernels = [] {
    Kernels changed = avx512_vnni_kernels();
    changed.isa = "amx";
    for (FastKernels& fast : changed.fast) {
      if (!fast.exists()) continue;
      // Measured on Emerald Rapids. In spans of 16, the float step leaves AMX nothing to gain.
      fast.tile = {fast.tile[span_index(16)], multiply_tiles<32>, multiply_tiles<64>};
      fast.most_packed_rows = std::min(fast.most_packed_rows, 31);
    }
    return changed;
  }();
  return kernels;
}

#endif
