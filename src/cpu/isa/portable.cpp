// The thin layer in plain C++, for any CPU. It is also the definition of the layer: another
// instruction set provides these same members.
#include "cpu/kernel/all.h"

namespace packmul::detail::cpu {
namespace {

struct Portable : Vectors<16> {
  static constexpr std::string_view kName = "portable";
  /// Rows in a register tile.
  static constexpr int kFloatRows = 2;
  static constexpr int kFastRows = 1;
  /// How many vectors of sums leave enough registers for their operands.
  static constexpr int kSumRegisters = 8;
  /// Zero leaves the packed kernels out of the build.
  static constexpr int kMostPackedExactRows = 0;
  static constexpr int kMostPackedFastRows = 0;

  template <class V, class Lane>
  static V build(const Lane& lane) {
    V vector{};
    for (size_t i = 0; i < sizeof vector / sizeof vector[0]; ++i) vector[i] = lane(i);
    return vector;
  }

  /// Fused or not, as long as it is always the same.
  static F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

  // One narrow value to or from each 32-bit lane.
  static I32 load_u8(const void* from) {
    return build<I32>([=](auto i) { return load<uint8_t>(from, i); });
  }
  static I32 load_u16(const void* from) {
    return build<I32>([=](auto i) { return load<uint16_t>(from, i); });
  }
  static F32 load_f16(const void* from) {
    return build<F32>([=](auto i) { return from_f16(load<uint16_t>(from, i)); });
  }
  static void store_u16(void* to, I32 values) {
    for (int i = 0; i < kWidth; ++i) store(to, i, static_cast<uint16_t>(values[i]));
  }
  static void store_f16(void* to, F32 values) {
    for (int i = 0; i < kWidth; ++i) store(to, i, to_f16(values[i]));
  }

  static F32 gather(const float* table, I32 indices) {
    return build<F32>([=](auto i) { return table[indices[i]]; });
  }

  static U8 subtract_to_zero(U8 a, U8 b) { return (a > b ? a : b) - b; }
  /// Negates the `bytes` for which `signs` has its top bit set.
  static U8 negate_where(U8 signs, U8 bytes) { return signs > 127 ? -bytes : bytes; }

  // The following work on each 128 bits of a vector separately.

  /// The same 16 bytes in each.
  static U8 repeat(const uint8_t* bytes) { return load_vector<U8>(bytes); }
  /// Four floats in each, `stride` floats after those in the one before.
  static F32 load_fours(const float* from, int64_t /*stride*/) { return load_vector<F32>(from); }
  static F32 zip_low(F32 a, F32 b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); }
  static F32 zip_high(F32 a, F32 b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); }

  /// `table[index % 16]` for indices below 128, and zero for the rest. A layer that has `look_up`,
  /// for longer tables, is given only indices below 16, and 128.
  [[gnu::noinline]] static U8 shuffle(U8 table, U8 indices) {
    return build<U8>([=](auto i) { return indices[i] < 128 ? table[indices[i] % 16] : 0; });
  }

  /// The first four float16s go to `first` and the other four to `second`.
  [[gnu::noinline]] static void widen_pair(U16 halves, F32& first, F32& second) {
    first = build<F32>([=](auto i) { return from_f16(halves[i]); });
    second = build<F32>([=](auto i) { return from_f16(halves[4 + i]); });
  }

  /// Sixteen floats.
  struct FloatTable {
    explicit FloatTable(const Tables& tables) : entries(tables.entries) {}

    /// `out[i]` gets the entries for byte i of each 32-bit lane.
    [[gnu::noinline]] void look_up(U8 codes, F32 (&out)[kQuad]) const {
      for (int i = 0; i < kQuad; ++i) out[i] = gather(entries, byte_of_lanes<Portable>(codes, i));
    }

    const float* entries;
  };

  /// What `Dot` wants taken off levels that go up to `top`: 0, or 128 to make them signed.
  static constexpr int level_bias(int /*top*/) { return 0; }
  /// The greatest top for which `Dot` is the same code, so that tile kernels can be shared.
  static constexpr int widest_top_like(int /*top*/) { return 255; }

  /// In each lane, the sum over `Steps` quads of four levels times four int8 activations.
  template <int Top, int Steps>
  struct Dot {
    using Operand = U8;
    static Operand operand(U8 levels) { return levels; }

    template <int Step>
    PACKMUL_INLINE void add(Operand levels, I32 x) {
      const I16 even = I16(U16(levels) & 255) * (I16(U16(x) << 8) >> 8);
      const I16 odd = I16(U16(levels) >> 8) * (I16(x) >> 8);
      for (const I16 products : {even, odd}) {
        sum += (I32(U32(products) << 16) >> 16) + (I32(products) >> 16);
      }
    }

    I32 total() const { return sum; }

    I32 sum{};
  };
};

constexpr Kernels kKernels = make_kernels<Portable>();

}  // namespace

const Kernels& portable_kernels() { return kKernels; }

}  // namespace packmul::detail::cpu
