#include "cuda/encoding.h"

#include <bit>

namespace packmul::detail::cuda {
namespace {

using namespace gpu;

void* add_zero_word(Job& job) {
  void* word = job.queue().allocate(sizeof(int32_t));
  job.add(Clear{word, sizeof(int32_t)});
  return word;
}

EncodeArguments describe_encoding(const Encoding& encoding, const ArrayView& in) {
  const Grouping grouping(encoding.spec);
  const int64_t octets = ceil_div(std::min(grouping.size, grouping.length), kOctet);
  EncodeArguments arguments{};
  arguments.in = describe(in);
  arguments.groups = grouping.count();
  arguments.length = grouping.length;
  arguments.inner = grouping.inner;
  arguments.group_size = grouping.size;
  arguments.per_line = grouping.per_line;
  arguments.team = std::bit_ceil(static_cast<unsigned>(std::min<int64_t>(octets, kWarp)));
  arguments.scale_rule = static_cast<int64_t>(encoding.scale_rule);
  arguments.grid_rounding = encoding.grid_rounding;
  arguments.allows_nan = encoding.allows_nan;
  arguments.tensor_scale = bits_of(encoding.constants.tensor_scale);
  arguments.tensor_range = bits_of(encoding.constants.tensor_range);
  arguments.scale_type = static_cast<int64_t>(encoding.spec.scales.type);
  return arguments;
}

Variant variant_of(Kind kind, const Encoding& encoding, const NamedEncoder& encoder) {
  return {.kind = kind,
          .format = encoding.spec.format,
          .encoder = encoder.name,
          .encoder_file = encoder.file};
}

struct Targets {
  void* out;
  void* scales;
  void* fault;
};

void launch_encode(Job& job, const DeviceEncoding& how, const NamedEncoder& encoder,
                   EncodeArguments arguments, const ArrayView& in, const Targets& to) {
  void* peak = nullptr;
  if (how.needs_peak) {
    const int64_t count = element_count(in.shape);
    peak = add_zero_word(job);
    job.launch({Kind::kPeak}, ceil_div(count, job.threads(Kind::kPeak) * kOctet * kOctet),
               WalkArguments{describe(in), count}, {in.data, peak});
    arguments.uses_peak = 1;
  }
  job.launch(variant_of(Kind::kEncode, how.encoding, encoder),
             ceil_div(arguments.groups, job.threads(Kind::kEncode) / arguments.team), arguments,
             {in.data, to.out, to.scales, peak, to.fault});
}

void add_nesting(Job& job, const Encoding& outer, const void* scales, const Geometry& geometry,
                 void* bytes, void* fault) {
  const ArrayView all{scales, DType::kFloat32, {Grouping(outer.spec).count()}};
  job.launch({Kind::kMean}, 1, WalkArguments{describe(all), all.shape[0]}, {scales, bytes, fault});
  const Encoding nested = nested_encoding(outer, all);
  EncodeArguments arguments = describe_encoding(nested, all);
  arguments.nests = 1;
  arguments.weight = describe_weight(geometry);
  launch_encode(job, {nested}, nested.method->encoder, arguments, all, {bytes, bytes, fault});
}

}  // namespace

bool can_encode(const Backend& backend, const Encoding& encoding) {
  const Scales& own = encoding.format().scales;
  const bool usual = own.type == ScaleType::kLikeTensor
                         ? encoding.spec.scale_dtype() == encoding.spec.dtype
                         : own == encoding.spec.scales;
  return backend.has(Kind::kEncode) && !encoding.method->encoder.file.empty() && usual;
}

const void* add_quantize(Job& job, const DeviceEncoding& how, const ArrayView& w,
                         const Geometry& geometry, void* bytes) {
  Queue& queue = job.queue();
  const bool nested = geometry.spec.is_nested();
  EncodeArguments arguments = describe_encoding(how.encoding, w);
  arguments.keeps_constants = !nested;
  if (!nested) arguments.weight = describe_weight(geometry);
  const Targets to{
      .out = queue.allocate(element_count(w.shape)),
      .scales = nested ? queue.allocate(arguments.groups * size_of(DType::kFloat32)) : bytes,
      .fault = add_zero_word(job)};

  // Gaps are zeroed, so that equal tensors are equal bytes.
  job.add(Clear{bytes, geometry.codes_at});
  job.add(Clear{static_cast<std::byte*>(bytes) + geometry.nbytes - kLineBytes, kLineBytes});
  launch_encode(job, how, how.encoding.method->encoder, arguments, w, to);
  if (nested) add_nesting(job, how.encoding, to.scales, geometry, bytes, to.fault);
  const int64_t rows = geometry.matrices * geometry.rows;
  job.launch({Kind::kPack, geometry.spec.format},
             ceil_div(rows, kLanes) * ceil_div(geometry.columns, kStrip),
             PackArguments{describe_weight(geometry), rows}, {to.out, bytes});
  return to.fault;
}

void add_fake_quantize(Job& job, const DeviceEncoding& how, const ArrayView& x, void* out) {
  EncodeArguments arguments = describe_encoding(how.encoding, x);
  arguments.allows_nan = 1;
  arguments.writes = kWriteValues;
  arguments.out = {static_cast<int64_t>(x.dtype), is_aligned(out)};
  launch_encode(job, how, how.encoding.method->simulating(), arguments, x,
                {out, nullptr, fault_word(job.queue())});
}

void add_brevitas_gradient(Job& job, const Encoding& encoding, const ArrayView& x, const void* grad,
                           Role role, void* out) {
  EncodeArguments arguments = describe_encoding(encoding, x);
  arguments.role = static_cast<int64_t>(role);
  const int64_t room = arguments.groups * std::min(arguments.group_size, arguments.length);
  job.launch(variant_of(Kind::kBrevitasGradient, encoding, encoding.method->encoder),
             ceil_div(arguments.groups, job.threads(Kind::kBrevitasGradient)), arguments,
             {x.data, grad, out, job.queue().allocate(9 * room)});
}

Operand add_rounding(Job& job, const Encoding& encoding, const ArrayView& x) {
  Queue& queue = job.queue();
  const DType dtype =
      encoding.format().element == Element::kSigned ? DType::kInt8 : DType::kBFloat16;
  EncodeArguments arguments = describe_encoding(encoding, x);
  const Targets to{.out = queue.allocate(element_count(x.shape) * size_of(dtype)),
                   .scales = queue.allocate(arguments.groups * size_of(DType::kFloat32)),
                   .fault = fault_word(queue)};
  arguments.writes = kWriteElements;
  arguments.out = {static_cast<int64_t>(dtype), 1};
  launch_encode(job, {encoding}, encoding.method->encoder, arguments, x, to);
  return {{to.out, dtype, x.shape}, to.scales};
}

}  // namespace packmul::detail::cuda
