// The thin layer for NEON with the dot-product extension. portable.cpp says what each member means.
#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/isa/target.h"

#if defined(__clang__)
PACKMUL_BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_DOTPROD)
PACKMUL_BEGIN_TARGET("+dotprod")
#else
PACKMUL_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#include "cpu/kernel/all.h"

namespace packmul::detail::cpu {
namespace {

struct Neon : Vectors<16> {
  static constexpr std::string_view kName = "neon_dotprod";
  // From the count of registers; not tuned on hardware.
  static constexpr int kFloatRows = 6;
  static constexpr int kFastRows = 4;
  static constexpr int kSumRegisters = 24;
  static constexpr int kMostPackedExactRows = 1;
  static constexpr int kMostPackedFastRows = 16;

  PACKMUL_INLINE static F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

  PACKMUL_INLINE static I32 load_u8(const void* from) {
    return I32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
  }
  PACKMUL_INLINE static I32 load_u16(const void* from) {
    return I32(vmovl_u16(load_vector<uint16x4_t>(from)));
  }
  PACKMUL_INLINE static F32 load_f16(const void* from) {
    return vcvt_f32_f16(load_vector<float16x4_t>(from));
  }
  PACKMUL_INLINE static void store_u16(void* to, I32 values) {
    store_vector(to, 0, vmovn_s32(values));
  }
  PACKMUL_INLINE static void store_f16(void* to, F32 values) {
    store_vector(to, 0, vcvt_f16_f32(values));
  }

  PACKMUL_INLINE static F32 gather(const float* table, I32 indices) {
    return F32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
  }

  PACKMUL_INLINE static U8 subtract_to_zero(U8 a, U8 b) { return vqsubq_u8(a, b); }
  PACKMUL_INLINE static U8 negate_where(U8 signs, U8 bytes) { return signs > 127 ? -bytes : bytes; }

  PACKMUL_INLINE static U8 repeat(const uint8_t* bytes) { return load_vector<U8>(bytes); }
  PACKMUL_INLINE static F32 load_fours(const float* from, int64_t /*stride*/) {
    return load_vector<F32>(from);
  }
  PACKMUL_INLINE static F32 zip_low(F32 a, F32 b) { return vzip1q_f32(a, b); }
  PACKMUL_INLINE static F32 zip_high(F32 a, F32 b) { return vzip2q_f32(a, b); }
  PACKMUL_INLINE static U8 shuffle(U8 table, U8 indices) { return vqtbl1q_u8(table, indices); }
  PACKMUL_INLINE static U8 look_up(const U8 (&table)[2], U8 indices) {
    return vqtbl2q_u8(uint8x16x2_t{{table[0], table[1]}}, indices);
  }
  PACKMUL_INLINE static U8 look_up(const U8 (&table)[4], U8 indices) {
    return vqtbl4q_u8(uint8x16x4_t{{table[0], table[1], table[2], table[3]}}, indices);
  }

  PACKMUL_INLINE static void widen_pair(U16 halves, F32& first, F32& second) {
    const float16x8_t all = vreinterpretq_f16_u16(halves);
    first = vcvt_f32_f16(vget_low_f16(all));
    second = vcvt_high_f32_f16(all);
  }

  // The 16 floats are the 64 bytes that one lookup can reach.
  struct FloatTable {
    PACKMUL_INLINE explicit FloatTable(const Tables& tables)
        : entries(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(tables.entries))) {}

    PACKMUL_INLINE void look_up(U8 codes, F32 (&out)[kQuad]) const {
      constexpr U8 kLane{0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
      constexpr U8 kByte{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
      const U8 offsets = codes << 2;
      PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
        const U8 indices = shuffle(offsets, kLane + static_cast<uint8_t>(i)) | kByte;
        out[i] = F32(vqtbl4q_u8(entries, indices));
      }
    }

    uint8x16x4_t entries;
  };

  // Both operands of the dot product are signed.
  static constexpr int level_bias(int top) { return top > 127 ? 128 : 0; }
  static constexpr int widest_top_like(int /*top*/) { return 255; }

  template <int Top, int Steps>
  struct Dot {
    using Operand = int8x16_t;
    PACKMUL_INLINE static Operand operand(U8 levels) { return vreinterpretq_s8_u8(levels); }

    template <int Step>
    PACKMUL_INLINE void add(Operand levels, I32 x) {
      sum = vdotq_s32(Step == 0 ? I32{} : sum, levels, vreinterpretq_s8_s32(x));
    }

    PACKMUL_INLINE I32 total() const { return sum; }

    I32 sum;
  };
};

constexpr Kernels kKernels = make_kernels<Neon>();

}  // namespace
}  // namespace packmul::detail::cpu

PACKMUL_END_TARGET

const packmul::detail::cpu::Kernels& packmul::detail::cpu::neon_kernels() { return kKernels; }

#endif
