#include "tensor/packed.h"

#include <array>
#include <bit>
#include <cstring>

#include "base/unroll.h"

namespace packmul::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "every layout is little-endian");

constexpr uint32_t kEachByte = 0x01010101;

// Signed codes are held with the sign bit flipped, so that kernels see only unsigned integers.
uint32_t flipped_bits(const Format& format) {
  return format.element == Element::kSigned ? kEachByte << (format.bits - 1) : 0;
}

template <int Bits, class Visit>
PACKMUL_INLINE void for_each_field(const Visit& visit) {
  const auto fields = [&]<class P>(P plane) PACKMUL_INLINE_LAMBDA {
    for (int quad = 0; P::kPresent && quad < kQuadsPerBlock; ++quad) visit(plane, quad);
  };
  fields(Plane<Bits, 8>{});
  fields(Plane<Bits, 4>{});
  fields(Plane<Bits, 2>{});
  fields(Plane<Bits, 1>{});
}

// `lane` points at a row's lane in the first line, and lines are `width` lanes apart.
template <int Bits>
void write_blocks(const uint8_t* codes, int64_t blocks, uint32_t flip, std::byte* lane, int width) {
  for (int64_t block = 0; block < blocks; ++block) {
    std::array<uint32_t, Bits> lines{};
    for_each_field<Bits>([&]<class P>(P, int quad) {
      const uint32_t four = load<uint32_t>(codes, block * kQuadsPerBlock + quad) ^ flip;
      lines[P::line(quad)] |= (four >> P::kLowBit & P::kMask * kEachByte) << P::shift(quad);
    });
    for (int line = 0; line < Bits; ++line) store(lane, (block * Bits + line) * width, lines[line]);
  }
}

template <int Bits>
void read_blocks(const std::byte* lane, int width, int64_t blocks, uint32_t flip, uint8_t* codes) {
  for (int64_t block = 0; block < blocks; ++block) {
    std::array<uint32_t, kQuadsPerBlock> quads{};
    for_each_field<Bits>([&]<class P>(P, int quad) {
      const auto line = load<uint32_t>(lane, (block * Bits + P::line(quad)) * width);
      quads[quad] |= (line >> P::shift(quad) & P::kMask * kEachByte) << P::kLowBit;
    });
    for (int quad = 0; quad < kQuadsPerBlock; ++quad) {
      store(codes, block * kQuadsPerBlock + quad, quads[quad] ^ flip);
    }
  }
}

void copy_strided(const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride,
                  int64_t count) {
  if (from_stride == 1 && to_stride == 1) {
    copy_bytes(to, from, count);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

// Copies scales or offsets between the tensor's order and the stored one.
template <bool kToStored>
void move_scales(const Geometry& geometry, const std::byte* from, std::byte* to) {
  const int64_t size = size_of(geometry.spec.scale_dtype);
  if (!geometry.interleaved_scales) {
    copy_bytes(to, from, Grouping(geometry.spec).count() * size);
    return;
  }
  with_constant<1, 4>(static_cast<int>(size), [&](auto bytes) {
    const int64_t group_size = geometry.spec.group_size;
    for_each_piece(geometry, [&](Panel panel, int lane, int64_t column, int64_t count) {
      // A piece moves the groups that start in it.
      const int64_t first = ceil_div(column, group_size);
      const Run run = geometry.run(panel, lane, first * group_size);
      for (int64_t i = 0, groups = ceil_div(column + count, group_size) - first; i < groups; ++i) {
        const int64_t plain = (run.group + i * geometry.inner) * bytes;
        const int64_t stored = (run.position + i * panel.width) * bytes;
        std::memcpy(to + (kToStored ? stored : plain), from + (kToStored ? plain : stored), bytes);
      }
    });
  });
}

void pack_codes(const Parts& parts, const Geometry& geometry, std::byte* buffer) {
  const Format& format = *parts.spec.format;
  for_each_piece(geometry, [&](Panel panel, int lane, int64_t column, int64_t count) {
    std::array<uint8_t, kPiece> codes;
    const Slice slice = geometry.elements(panel.first_row + lane, column, count);
    copy_strided(parts.codes.data<uint8_t>() + slice.first, slice.stride, codes.data(), 1, count);
    std::fill(codes.begin() + count, codes.begin() + round_up(count, kBlock), 0);
    std::byte* first = buffer + geometry.block_offset(panel, column / kBlock) + lane * kQuad;
    with_constant<1, 8>(format.bits, [&](auto bits) {
      write_blocks<bits>(codes.data(), ceil_div(count, kBlock), flipped_bits(format), first,
                         panel.width);
    });
  });
}

}  // namespace

const float* Packed::table() const {
  return spec().own_table ? reinterpret_cast<const float*>(at(geometry_->table_at))
                          : format().table.data();
}

ScaleDecoder Packed::scale_decoder() const {
  return {spec().scale_type(), load<Constants>(at(0)), spec().nested_group_size,
          at(geometry_->nested_scales_at),
          spec().own_nested_table ? reinterpret_cast<const float*>(at(geometry_->nested_table_at))
                                  : dynamic_table().data()};
}

void Packed::read_codes(Panel panel, int lane, int64_t column, int64_t count,
                        uint8_t* codes) const {
  const std::byte* first = at(geometry_->block_offset(panel, column / kBlock) + lane * kQuad);
  with_constant<1, 8>(format().bits, [&](auto bits) {
    read_blocks<bits>(first, panel.width, ceil_div(count, kBlock), flipped_bits(format()), codes);
  });
}

std::shared_ptr<std::byte> allocate_packed(const Geometry& geometry) {
  std::shared_ptr<std::byte> buffer = allocate_weight(geometry.nbytes);
  std::memset(buffer.get(), 0, geometry.codes_at);
  std::memset(buffer.get() + geometry.nbytes - kLineBytes, 0, kLineBytes);
  return buffer;
}

QuantizedTensor pack(const Parts& parts) {
  const Spec& spec = parts.spec;
  auto geometry = std::make_shared<const Geometry>(spec);
  const std::shared_ptr<std::byte> buffer = allocate_packed(*geometry);
  std::byte* bytes = buffer.get();
  store(bytes, 0, parts.constants);
  if (spec.own_table) store(bytes + geometry->table_at, 0, parts.table);
  if (spec.own_nested_table) store(bytes + geometry->nested_table_at, 0, parts.nested_table);
  copy_bytes(bytes + geometry->nested_scales_at, parts.nested_scales.data(),
             parts.nested_scales.nbytes());
  move_scales<true>(*geometry, parts.scales.data(), bytes + geometry->scales_at);
  if (spec.format->has_offset()) {
    move_scales<true>(*geometry, parts.offsets.data(), bytes + geometry->offsets_at);
  }
  pack_codes(parts, *geometry, bytes);
  return QuantizedTensor(std::make_shared<const Packed>(std::move(geometry), buffer));
}

Array unpack_scales(const Packed& packed, int64_t offset) {
  Array scales(packed.spec().scale_dtype, packed.spec().scale_shape());
  move_scales<false>(packed.geometry(), packed.at(offset), scales.data());
  return scales;
}

Parts unpack(const Packed& packed) {
  const Geometry& geometry = packed.geometry();
  const ScaleDecoder decoder = packed.scale_decoder();
  Parts parts(packed.spec());
  parts.constants = decoder.constants;
  parts.table = load<Table>(packed.table());
  parts.nested_table = load<Table>(decoder.nested_table);
  copy_bytes(parts.nested_scales.data(), decoder.nested_scales, parts.nested_scales.nbytes());
  parts.scales = unpack_scales(packed, geometry.scales_at);
  if (packed.format().has_offset()) parts.offsets = unpack_scales(packed, geometry.offsets_at);
  for_each_piece(geometry, [&](Panel panel, int lane, int64_t column, int64_t count) {
    std::array<uint8_t, kPiece> codes;
    packed.read_codes(panel, lane, column, count, codes.data());
    const Slice slice = geometry.elements(panel.first_row + lane, column, count);
    copy_strided(codes.data(), 1, parts.codes.data<uint8_t>() + slice.first, slice.stride, count);
  });
  return parts;
}

}  // namespace packmul::detail
