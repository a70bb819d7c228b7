// The scales and offsets of a resident tensor, one group at a time.
#pragma once

#include "tensor/packed.h"

namespace packmul::detail {

class ResidentScalings {
 public:
  explicit ResidentScalings(const Packed& packed)
      : geometry_(packed.geometry()), bytes_(packed.at(0)), decoder_(packed.scale_decoder()) {}

  const ScaleDecoder& decoder() const { return decoder_; }

  Scaling operator()(Panel panel, int lane, const Run& run) const {
    const Scales& declared = decoder_.declared;
    const auto read = [&](Field field, int64_t in_row, int64_t in_tensor) {
      return geometry_[field].read(bytes_, panel, lane, in_row, in_tensor);
    };
    StoredScaling stored{read(Field::kScales, run.in_row, run.group)};
    if (declared.offset != Offset::kNone) {
      stored.offset = read(Field::kOffsets, run.in_row, run.group);
    }
    if (declared.super_group > 0) {
      const int64_t super = geometry_.super_group_of(run);
      stored.super_scale = read(Field::kSuperScales, super, super);
      if (declared.offset == Offset::kCoded) {
        stored.super_offset = read(Field::kSuperOffsets, super, super);
      }
    }
    return decoder_(stored);
  }

 private:
  const Geometry& geometry_;
  const std::byte* bytes_;
  ScaleDecoder decoder_;
};

}  // namespace packmul::detail
