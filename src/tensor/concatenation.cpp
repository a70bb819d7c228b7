#include "tensor/concatenation.h"

#include <cstring>

#include "base/check.h"

namespace packmul::detail {
namespace {

Spec with_length(Spec spec, int64_t length) {
  spec.shape[0] = length;
  validate("concatenate", spec);
  return spec;
}

}  // namespace

Concatenation::Concatenation(const Packed& first, int64_t length)
    : geometry_(std::make_shared<const Geometry>(with_length(first.spec(), length))) {
  const Spec& spec = geometry_->spec;
  if (spec.shape.size() < 2 || spec.shape.size() > 3 || spec.axis == 0 ||
      !geometry_->interleaved_scales) {
    fail("concatenate", "slabs of this ", spec.format->name, " tensor would share scales");
  }
  bytes_ = allocate_packed(*geometry_);
  copy_bytes(bytes_.get(), first.at(0), geometry_->nested_scales_at);  // constants and tables
  add(first);
}

void Concatenation::add(const Packed& slab) {
  const Geometry& whole = *geometry_;
  const Geometry& part = slab.geometry();
  const int64_t rows = part.spec.shape[0] == 0 ? 0 : part.matrices * part.rows;
  if (with_length(part.spec, whole.spec.shape[0]) != whole.spec ||
      std::memcmp(slab.at(0), bytes_.get(), whole.nested_scales_at) != 0) {
    fail("concatenate", "the slabs differ in their format, shape, groups or tensor scale");
  }
  if (rows_ + rows > whole.matrices * whole.rows ||
      (whole.spec.shape.size() == 2 && rows_ % kLanes != 0)) {
    fail("concatenate", "a slab of shape ", part.spec.shape, " can't start at row ", rows_, " of ",
         whole.spec.shape);
  }
  const auto copy = [&](int64_t to, int64_t from, int64_t row_bytes) {
    copy_bytes(bytes_.get() + to + rows_ * row_bytes, slab.at(from), rows * row_bytes);
  };
  const int64_t scale_bytes = whole.groups_per_row * size_of(whole.spec.scale_dtype);
  copy(whole.scales_at, part.scales_at, scale_bytes);
  if (whole.spec.format->has_offset()) copy(whole.offsets_at, part.offsets_at, scale_bytes);
  copy(whole.codes_at, part.codes_at, whole.blocks * whole.spec.format->bits * kQuad);
  rows_ += rows;
}

QuantizedTensor Concatenation::finish() const {
  if (rows_ != geometry_->matrices * geometry_->rows) {
    fail("concatenate", "the slabs end at row ", rows_, " of ", geometry_->spec.shape);
  }
  return QuantizedTensor(std::make_shared<const Packed>(geometry_, bytes_));
}

}  // namespace packmul::detail
