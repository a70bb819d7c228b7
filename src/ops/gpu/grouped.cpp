#include "cuda/encoding.h"
#include "encode/encode.h"
#include "ops/checks.h"
#include "ops/gpu/operations.h"
#include "ops/gpu/trial.h"

namespace packmul::detail::gpu {
namespace {

// A trial's groups. The first is not local, one is empty, and a row is left over.
constexpr int64_t kTrialOffset = 1;
constexpr int64_t kTrialGroupedRows = 23;

Trial::Input trial_sizes(Trial& trial, DType dtype, int64_t rows) {
  return trial.integers(dtype, {2, 3, 0, rows - 6});
}

void check_sizes(Queue& queue, std::string_view op, const ArrayView& group_sizes, int64_t rows) {
  if (queue.fault_word() == nullptr)
    read_group_sizes(op, download(queue, group_sizes).view(), rows);
}

Operand round_on_host(Queue& queue, const Encoding& encoding, const ArrayView& x) {
  const Parts parts = encode(encoding, download(queue, x).view());
  const Array elements(DType::kFloat32, x.shape);
  const uint8_t* codes = parts.codes.data<uint8_t>();
  std::transform(codes, codes + elements.size(), elements.data<float>(),
                 [&](uint8_t code) { return parts.table[code]; });
  return {upload(queue, elements.view()), upload(queue, parts.scales.view()).data};
}

Operand operand(Job& job, std::string_view option, const ArrayView& array,
                const std::string& format, int axis) {
  if (format.empty()) return {array};
  const Encoding encoding = operand_encoding(option, array, format, axis);
  if (element_count(array.shape) == 0) return {array};
  return cuda::can_encode(job.queue().backend(), encoding)
             ? cuda::add_rounding(job, encoding, array)
             : round_on_host(job.queue(), encoding, array);
}

// The host does not know the sizes. It allows for groups of twice the average, unless there are so
// few rows that most groups have one or none.
int64_t likely_rows(int64_t rows, const ArrayView& group_sizes) {
  return std::min(rows, ceil_div(2 * rows, std::max<int64_t>(group_sizes.shape[0], 1)));
}

// A trial passes the route of the job that it stands for.
Route add_plain_gmm(Job& job, const ArrayView& lhs, const ArrayView& rhs,
                    const ArrayView& group_sizes, const MutableArrayView& out,
                    const GmmOptions& options, const Route* given) {
  const Operand left = operand(job, "lhs_format", lhs, options.lhs_format, 1);
  const Operand right = operand(job, "rhs_format", rhs, options.rhs_format, summed_axis(options));
  const Route route = given != nullptr ? *given
                                       : plain_route(job.queue(), left, right,
                                                     likely_rows(lhs.shape[0], group_sizes), false,
                                                     !options.transpose_rhs);
  add_gmm(job, {left, right, group_sizes, out, options}, route);
  return route;
}

// The arrays of a small `gmm`, on both sides.
struct GmmTrial {
  GmmTrial(Trial& trial, const Shape& rhs_shape, const ArrayView& like_lhs, DType sizes_dtype,
           DType out_dtype, DType multiplied_in, const GmmOptions& options)
      : lhs(trial.floats(like_lhs.dtype, {kTrialGroupedRows, rhs_shape[summed_axis(options)]})),
        sizes(trial_sizes(trial, sizes_dtype, kTrialGroupedRows)),
        existing(trial.floats(out_dtype, {kTrialGroupedRows, rhs_shape[3 - summed_axis(options)]})),
        out(trial.output(out_dtype, existing.host.shape(),
                         product_tolerance({out_dtype, multiplied_in}))),
        on_host(options),
        on_device(options) {
    on_host.group_offset = on_device.group_offset = kTrialOffset;
    on_host.precision = Precision::kExact;
    on_host.existing_out = existing.host.view();
    on_device.existing_out = existing.device;
  }

  Trial::Input lhs;
  Trial::Input sizes;
  Trial::Input existing;
  Trial::Output out;
  GmmOptions on_host;
  GmmOptions on_device;
};

}  // namespace

void gmm(Queue& queue, const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
         const MutableArrayView& out, const GmmOptions& options) {
  const Sizes sizes = check_gmm(lhs, rhs, group_sizes, out, options);
  check_addresses("gmm", {lhs, rhs, group_sizes, options.existing_out, readable(out)});
  check_sizes(queue, "gmm", group_sizes, sizes.rows);
  Job job(queue);
  const Route route = add_plain_gmm(job, lhs, rhs, group_sizes, out, options, nullptr);
  const CodePath path = code_path("gmm", lhs.dtype, rhs.dtype, out.dtype, options.transpose_rhs);
  run_once_tried(path, job, [&](Trial& trial) {
    const int64_t depth = trial_depth(route);
    const auto matrices = trial.floats(
        rhs.dtype, options.transpose_rhs ? Shape{3, 136, depth} : Shape{3, depth, 136});
    GmmTrial small(trial, matrices.host.shape(), lhs, group_sizes.dtype, out.dtype, DType::kFloat32,
                   options);
    // An empty operand is not rounded, and the route may then be for its own type.
    if (element_count(lhs.shape) == 0) small.on_host.lhs_format = small.on_device.lhs_format = "";
    if (element_count(rhs.shape) == 0) small.on_host.rhs_format = small.on_device.rhs_format = "";
    packmul::gmm(small.lhs.host.view(), matrices.host.view(), small.sizes.host.view(),
                 small.out.expected, small.on_host);
    add_plain_gmm(trial.job, small.lhs.device, matrices.device, small.sizes.device,
                  small.out.actual, small.on_device, &route);
  });
}

void gmm(Queue& queue, const ArrayView& lhs, Resident rhs, const ArrayView& group_sizes,
         const MutableArrayView& out, const GmmOptions& options) {
  const Spec& spec = rhs.spec();
  const Sizes sizes = check_gmm(lhs, spec, group_sizes, out, options);
  if (spec.axis == 0) {
    const MutableArrayView decoded{
        queue.allocate(element_count(spec.shape) * size_of(DType::kFloat32)), DType::kFloat32,
        spec.shape};
    GmmOptions plain = options;
    plain.rhs_format.clear();
    dequantize(queue, rhs, decoded);
    gmm(queue, lhs, readable(decoded), group_sizes, out, plain);
    return;
  }
  check_address("gmm", rhs);
  check_addresses("gmm", {lhs, group_sizes, options.existing_out, readable(out)});
  check_sizes(queue, "gmm", group_sizes, sizes.rows);

  const Route route =
      choose_route({.backend = &queue.backend(),
                    .processor = queue.processor(),
                    .geometry = rhs.geometry,
                    .along = sums_along_groups(spec, summed_axis(options)),
                    .dtype = lhs.dtype,
                    .aligned = is_aligned(lhs.data),
                    .rows = likely_rows(sizes.rows, group_sizes),
                    .grouped = true,
                    .has_dense_product = false},
                   options.lhs_format.empty() ? forced_route() : Wish{Kind::kTiles});
  Job job(queue);
  add_gmm(job,
          {operand(job, "lhs_format", lhs, options.lhs_format, 1), rhs, group_sizes, out, options},
          route);
  const CodePath path = code_path("gmm", lhs.dtype, out.dtype, options.transpose_rhs,
                                  arrangement_of(*rhs.geometry), !options.lhs_format.empty());
  run_once_tried(path, job, [&](Trial& trial) {
    const auto matrices = trial.weight(*rhs.geometry, route);
    const GmmTrial small(trial, matrices.host.shape(), lhs, group_sizes.dtype, out.dtype,
                         route.dtype, options);
    packmul::gmm(small.lhs.host.view(), matrices.host, small.sizes.host.view(), small.out.expected,
                 small.on_host);
    const Operand left = operand(trial.job, "lhs_format", small.lhs.device, options.lhs_format, 1);
    add_gmm(trial.job,
            {left, matrices.device, small.sizes.device, small.out.actual, small.on_device}, route);
  });
}

void tgmm(Queue& queue, const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
          const MutableArrayView& out, const TgmmOptions& options) {
  const Sizes sizes = check_tgmm(lhs, rhs, group_sizes, out, options);
  check_addresses("tgmm", {lhs, rhs, group_sizes, options.existing_out, readable(out)});
  check_sizes(queue, "tgmm", group_sizes, sizes.depth);
  Job job(queue);
  // A group starts anywhere, so octets that run along the summed axis are not aligned.
  Route route = plain_route(queue, {lhs}, {rhs}, out.shape[1], true, true);
  if (!options.transpose_lhs) route = {Kind::kTiles, route.dtype};
  add_tgmm(job, lhs, rhs, group_sizes, out, options, route);
  const CodePath path = code_path("tgmm", lhs.dtype, rhs.dtype, out.dtype, options.transpose_lhs);
  run_once_tried(path, job, [&](Trial& trial) {
    const int64_t depth = trial_depth(route);
    constexpr int64_t kLines = kTile + 8;
    const bool turned = options.transpose_lhs;
    const auto left = trial.floats(lhs.dtype, turned ? Shape{depth, kLines} : Shape{kLines, depth});
    const auto right = trial.floats(rhs.dtype, {depth, kLines});
    const auto groups = trial_sizes(trial, group_sizes.dtype, depth);
    const auto result =
        trial.output(out.dtype, {3, kLines, kLines}, product_tolerance({out.dtype}));
    const TgmmOptions small{.transpose_lhs = turned, .group_offset = kTrialOffset};
    packmul::tgmm(left.host.view(), right.host.view(), groups.host.view(), result.expected, small);
    add_tgmm(trial.job, left.device, right.device, groups.device, result.actual, small, route);
  });
}

}  // namespace packmul::detail::gpu
