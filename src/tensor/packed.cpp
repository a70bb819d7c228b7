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

// Calls `visit(panel, lane, first)` for each row, in parallel. In the tensor's order, the row's
// numbers start at `first` and are `geometry.inner` apart.
template <class Visit>
void for_each_row(const Geometry& geometry, const Placement& place, const Visit& visit) {
  const int64_t panels = geometry.panels_per_matrix();
  const int64_t inner = geometry.inner;
  parallel_ranges(geometry.matrices * panels, place.per_row * kLanes,
                  [&](int64_t begin, int64_t end) {
                    for (int64_t i = begin; i < end; ++i) {
                      const Panel panel = geometry.panel(i / panels, i % panels);
                      for (int lane = 0; lane < panel.width; ++lane) {
                        const int64_t row = panel.first_row + lane;
                        visit(panel, lane, row / inner * place.per_row * inner + row % inner);
                      }
                    }
                  });
}

// `buffer` starts as zeros.
void pack_field(const Geometry& geometry, const Placement& place, const Array& from,
                std::byte* buffer) {
  if (!place.interleaved) {
    copy_bytes(buffer + place.at, from.data(), from.nbytes());
    return;
  }
  const int64_t inner = geometry.inner;
  with_constant<1, 4>(static_cast<int>(size_of(from.dtype())), [&](auto bytes) {
    for_each_row(geometry, place, [&](Panel panel, int lane, int64_t first) {
      std::byte* to = buffer + place.panel_at(panel);
      const auto add = [&](int64_t word, uint32_t bits) {
        const int64_t index = word * panel.width + lane;
        store(to, index, load<uint32_t>(to, index) | bits);
      };
      for (int64_t i = 0; i < place.per_row; ++i) {
        const std::byte* number = from.data() + (first + i * inner) * bytes;
        if (place.bits >= 8) {
          std::memcpy(to + (i * panel.width + lane) * bytes, number, bytes);
          continue;
        }
        const uint32_t code = load<uint8_t>(number);
        const int64_t shift = i * place.bits % 32;
        add(i * place.bits / 32, code << shift);
        if (shift + place.bits > 32) add(i * place.bits / 32 + 1, code >> (32 - shift));
      }
    });
  });
}

void unpack_field(const Packed& packed, const Placement& place, const Array& to) {
  if (!place.interleaved) {
    copy_bytes(to.data(), packed.at(place.at), to.nbytes());
    return;
  }
  const int64_t inner = packed.geometry().inner;
  with_constant<1, 4>(static_cast<int>(size_of(to.dtype())), [&](auto bytes) {
    for_each_row(packed.geometry(), place, [&](Panel panel, int lane, int64_t first) {
      for (int64_t i = 0; i < place.per_row; ++i) {
        const uint32_t number = place.read(packed.at(0), panel, lane, i, 0);
        std::memcpy(to.data() + (first + i * inner) * bytes, &number, bytes);
      }
    });
  });
}

// `parts` has the tensor's spec.
void unpack_all_but_codes(const Packed& packed, Parts& parts) {
  const ScaleDecoder decoder = packed.scale_decoder();
  parts.constants = decoder.constants;
  parts.table = load<Table>(packed.table());
  parts.nested_table = load<Table>(decoder.table);
  for (const Field field : kFields) unpack_field(packed, packed.geometry()[field], parts[field]);
  const auto last = static_cast<uint32_t>(packed.geometry().columns - 1);
  std::transform(packed.places(0), packed.places(0) + parts.places.size(),
                 parts.places.data<int32_t>(),
                 [=](uint32_t place) { return static_cast<int32_t>(std::min(place, last)); });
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
  return {spec().scales, load<Constants>(at(0)),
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
  for (const int64_t end : {geometry.places_at, geometry.nbytes}) {
    std::memset(buffer.get() + end - kLineBytes, 0, kLineBytes);
  }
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
  for (const Field field : kFields) pack_field(*geometry, (*geometry)[field], parts[field], bytes);
  pack_codes(parts, *geometry, bytes);
  copy_bytes(bytes + geometry->places_at, parts.places.data(), parts.places.nbytes());
  return QuantizedTensor(std::make_shared<const Packed>(std::move(geometry), buffer));
}

Parts unpack_scales(const Packed& packed) {
  Parts parts(packed.spec(), Array());
  unpack_all_but_codes(packed, parts);
  return parts;
}

Parts unpack(const Packed& packed) {
  const Geometry& geometry = packed.geometry();
  Parts parts(packed.spec());
  unpack_all_but_codes(packed, parts);
  for_each_piece(geometry, [&](Panel panel, int lane, int64_t column, int64_t count) {
    std::array<uint8_t, kPiece> codes;
    packed.read_codes(panel, lane, column, count, codes.data());
    const Slice slice = geometry.elements(panel.first_row + lane, column, count);
    copy_strided(codes.data(), 1, parts.codes.data<uint8_t>() + slice.first, slice.stride, count);
  });
  return parts;
}

}  // namespace packmul::detail
