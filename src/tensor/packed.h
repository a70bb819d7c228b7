// The one resident copy of a quantized tensor, and the lossless moves to and from `Parts`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/threads.h"
#include "format/parts.h"
#include "packmul/tensor.h"
#include "tensor/geometry.h"

namespace packmul::detail {

class Packed {
 public:
  /// `bytes` has `geometry->nbytes` of them. Any content is safe to read.
  Packed(std::shared_ptr<const Geometry> geometry, std::shared_ptr<const std::byte> bytes)
      : geometry_(std::move(geometry)), bytes_(std::move(bytes)) {}

  const Geometry& geometry() const { return *geometry_; }
  const std::shared_ptr<const Geometry>& shared_geometry() const { return geometry_; }
  const Spec& spec() const { return geometry_->spec; }
  const Format& format() const { return *spec().format; }
  const std::byte* at(int64_t offset) const { return bytes_.get() + offset; }

  const float* table() const;
  ScaleDecoder scale_decoder() const;

  /// For an ordered tensor: the same bytes as a plain stack, with a matrix for each section.
  Packed held() const { return {geometry_->held, bytes_}; }

  /// Where each column of a section is held. Readers clamp these, since any bytes may be borrowed.
  const uint32_t* places(int64_t section) const {
    return reinterpret_cast<const uint32_t*>(at(geometry_->places_at)) +
           section * geometry_->columns;
  }

  /// Reads `count` codes of a panel's row, from `column`, which starts a block.
  /// `codes` must have room for whole blocks.
  void read_codes(Panel panel, int lane, int64_t column, int64_t count, uint8_t* codes) const;

 private:
  std::shared_ptr<const Geometry> geometry_;
  std::shared_ptr<const std::byte> bytes_;
};

/// Only the codes are left uninitialized. Gaps are zeroed, so that equal tensors are equal bytes.
std::shared_ptr<std::byte> allocate_packed(const Geometry& geometry);

QuantizedTensor pack(const Parts& parts);

Parts unpack(const Packed& packed);

/// All but the codes, which are left empty.
Parts unpack_scales(const Packed& packed);

/// Columns that are handled at a time, so that buffers stay small however long a row is.
inline constexpr int64_t kPiece = 2048;

/// Calls `visit(panel, lane, column, count)` for each piece of each row, in parallel.
/// The rows of a panel share lines, so one thread takes them all.
template <class Visit>
void for_each_piece(const Geometry& geometry, const Visit& visit) {
  const int64_t pieces = ceil_div(geometry.columns, kPiece);
  const int64_t panels = geometry.panels_per_matrix();
  const int64_t cost =
      std::min(geometry.columns, kPiece) * std::min<int64_t>(geometry.rows, kLanes);
  parallel_ranges(geometry.matrices * panels * pieces, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Panel panel = geometry.panel(i / pieces / panels, i / pieces % panels);
      const int64_t column = i % pieces * kPiece;
      for (int lane = 0; lane < panel.width; ++lane) {
        visit(panel, lane, column, std::min(kPiece, geometry.columns - column));
      }
    }
  });
}

}  // namespace packmul::detail
