#include "tensor/concatenation.h"

#include "base/check.h"
#include "format/rows.h"

namespace packmul::detail {
namespace {

constexpr std::string_view kOp = "concatenate";

Heading heading_of(const Packed& packed) {
  return {packed.spec(), packed.scale_decoder().constants, packed.table()};
}

// Whether the pieces' held rows, one after another, are the whole's, and on the same panels.
bool lies_as_in_whole(const Geometry& piece) {
  const Spec& spec = piece.spec;
  return spec_of_rows(kOp, spec, spec.shape[0]) == spec &&
         (spec.shape.size() == 3 || piece.rows % kLanes == 0);
}

}  // namespace

void Concatenation::start(const Packed& first) {
  geometry_ = std::make_shared<const Geometry>(spec_of_rows(kOp, first.spec(), length_));
  bytes_ = allocate_packed(*geometry_);
  Constants constants = first.scale_decoder().constants;
  constants.nested_offset = 0;
  store(bytes_.get(), 0, constants);
  if (first.spec().own_table) {
    copy_bytes(bytes_.get() + geometry_->table_at, first.table(), sizeof(Table));
  }
}

void Concatenation::add(const Packed& piece) {
  if (!geometry_) start(piece);
  const Packed whole(geometry_, bytes_);
  check_joinable(heading_of(whole), heading_of(piece));
  added_ += piece.spec().shape[0];
  if (added_ > length_) {
    fail(kOp, "the pieces reach index ", added_, " of ", whole.spec().shape);
  }
  if (waiting_.empty() && lies_as_in_whole(piece.geometry())) {
    copy(piece);
    return;
  }
  waiting_.push_back(unpack(piece));
  const bool ends_on_panel = whole.spec().shape.size() == 3 || added_ % kLanes == 0;
  if (ends_on_panel || added_ == length_) {
    copy(pack(concatenate(waiting_)).packed());
    waiting_.clear();
  }
}

// `piece` is the last of what has been added.
void Concatenation::copy(const Packed& piece) {
  const Geometry& whole = *geometry_;
  const Geometry& part = piece.geometry();
  const int64_t length = part.spec.shape[0];
  if (length == 0) return;
  const auto append = [&](int64_t to, int64_t from, int64_t bytes) {
    copy_bytes(bytes_.get() + to + bytes / length * (added_ - length), piece.at(from), bytes);
  };
  for (const Field field : kFields) append(whole[field].at, part[field].at, part[field].bytes);
  append(whole.codes_at, part.codes_at, part.code_bytes());
  if (part.spec.is_ordered()) {
    const int64_t bytes = part.places_bytes();
    const int64_t unit = part.spec.shape.size() == 2 ? part.spec.section_rows : 1;
    const int64_t before = bytes / (length / unit) * ((added_ - length) / unit);
    copy_bytes(bytes_.get() + whole.places_at + before, piece.at(part.places_at), bytes);
  }
}

QuantizedTensor Concatenation::finish() const {
  if (!geometry_) fail(kOp, "there are no pieces");
  if (added_ != length_) {
    fail(kOp, "the pieces end at index ", added_, " of ", geometry_->spec.shape);
  }
  return QuantizedTensor(std::make_shared<const Packed>(geometry_, bytes_));
}

QuantizedTensor with_leading_axis(const QuantizedTensor& q) {
  const Packed& packed = q.packed();
  if (q.shape().size() != 2) return pack(with_leading_axis(unpack(packed)));
  // A matrix and a stack of one are the same bytes.
  const auto owner = std::make_shared<const QuantizedTensor>(q);
  return QuantizedTensor(std::make_shared<const Packed>(
      std::make_shared<const Geometry>(with_leading_axis(packed.spec())),
      std::shared_ptr<const std::byte>(owner, packed.at(0))));
}

}  // namespace packmul::detail
