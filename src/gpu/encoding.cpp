#include "gpu/encoding.h"

#include <bit>

#include "encode/brevitas.h"
#include "encode/groups.h"

namespace packmul::detail::gpu {
namespace {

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
  arguments.scale_type = static_cast<int64_t>(encoding.spec.scale_type());
  return arguments;
}

struct Targets {
  void* out;
  void* scales;
  void* fault;
};

void launch_encode(Job& job, const DeviceEncoding& how, Encoder* encoder, EncodeArguments arguments,
                   const ArrayView& in, const Targets& to) {
  void* peak = nullptr;
  if (how.needs_peak) {
    const Variant variant{Kind::kPeak};
    const int64_t count = element_count(in.shape);
    peak = add_zero_word(job);
    job.launch(variant, ceil_div(count, variant.threads() * kOctet * kOctet),
               WalkArguments{describe(in), count}, {in.data, peak});
    arguments.uses_peak = 1;
  }
  const Variant variant{
      .kind = Kind::kEncode, .format = how.encoding.spec.format, .encoder = find_encoder(encoder)};
  job.launch(variant, ceil_div(arguments.groups, variant.threads() / arguments.team), arguments,
             {in.data, to.out, to.scales, peak, to.fault});
}

void add_nesting(Job& job, const Encoding& outer, const void* scales, const Geometry& geometry,
                 void* bytes, void* fault) {
  const ArrayView all{scales, DType::kFloat32, {Grouping(outer.spec).count()}};
  job.launch({Kind::kMean}, 1, WalkArguments{describe(all), all.shape[0]}, {scales, bytes, fault});
  const Encoding nested = nested_encoding(outer, all);
  EncodeArguments arguments = describe_encoding(nested, all);
  arguments.centred = 1;
  arguments.out_at = geometry.scales_at;
  arguments.weight.scales_at = geometry.nested_scales_at;
  launch_encode(job, {nested}, nested.encoder, arguments, all, {bytes, bytes, fault});
}

Operand round_on_host(Queue& queue, const Encoding& encoding, const ArrayView& x) {
  const Parts parts = encode(encoding, download(queue, x).view());
  const Array elements(DType::kFloat32, x.shape);
  const uint8_t* codes = parts.codes.data<uint8_t>();
  std::transform(codes, codes + elements.size(), elements.data<float>(),
                 [&](uint8_t code) { return parts.table[code]; });
  return {upload(queue, elements.view()), upload(queue, parts.scales.view()).data};
}

}  // namespace

bool can_encode(Backend backend, const Encoding& encoding) {
  return backend == Backend::kCuda && find_encoder(encoding.encoder) >= 0;
}

Spec quantized_spec(const Encoding& encoding, bool double_quant) {
  return double_quant ? with_nested_scales(encoding.spec) : encoding.spec;
}

const void* add_quantize(Job& job, const DeviceEncoding& how, const ArrayView& w,
                         const Geometry& geometry, void* bytes) {
  Queue& queue = job.queue();
  const bool nested = geometry.spec.nested_group_size > 0;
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
  launch_encode(job, how, how.encoding.encoder, arguments, w, to);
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
  Encoder* encoder =
      how.encoding.encoder == encode_brevitas ? simulate_brevitas : how.encoding.encoder;
  launch_encode(job, how, encoder, arguments, x, {out, nullptr, fault_word(job.queue())});
}

void add_brevitas_gradient(Job& job, const Encoding& encoding, const ArrayView& x, const void* grad,
                           Role role, void* out) {
  EncodeArguments arguments = describe_encoding(encoding, x);
  arguments.role = static_cast<int64_t>(role);
  const int64_t room = arguments.groups * std::min(arguments.group_size, arguments.length);
  const Variant variant{.kind = Kind::kBrevitasGradient,
                        .format = encoding.spec.format,
                        .encoder = find_encoder(encode_brevitas)};
  job.launch(variant, ceil_div(arguments.groups, variant.threads()), arguments,
             {x.data, grad, out, job.queue().allocate(9 * room)});
}

Operand add_rounding(Job& job, const Encoding& encoding, const ArrayView& x) {
  Queue& queue = job.queue();
  if (element_count(x.shape) == 0) return {x};
  if (!can_encode(queue.backend(), encoding)) return round_on_host(queue, encoding, x);
  const DType dtype =
      encoding.format().family == Family::kInteger ? DType::kInt8 : DType::kBFloat16;
  EncodeArguments arguments = describe_encoding(encoding, x);
  const Targets to{.out = queue.allocate(element_count(x.shape) * size_of(dtype)),
                   .scales = queue.allocate(arguments.groups * size_of(DType::kFloat32)),
                   .fault = fault_word(queue)};
  arguments.writes = kWriteElements;
  arguments.out = {static_cast<int64_t>(dtype), 1};
  launch_encode(job, {encoding}, encoding.encoder, arguments, x, to);
  return {{to.out, dtype, x.shape}, to.scales};
}

}  // namespace packmul::detail::gpu
