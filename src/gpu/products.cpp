#include "gpu/products.h"

#include <algorithm>

namespace packmul::detail::gpu {
namespace {

struct Buffers {
  const void* left;
  const void* right;
  void* out;
  const void* extra = nullptr;
  const void* bands = nullptr;
  const void* left_scales = nullptr;
  const void* right_scales = nullptr;
};

// For a matrix, or each of a stack, whose inputs run along its last axis or the one before.
OperandArguments describe_operand(const Operand& operand, bool inputs_last) {
  const Shape& shape = operand.array.shape;
  const int64_t width = shape.back();
  return {.array = describe(operand.array),
          .matrix_stride = shape.size() == 3 ? shape[1] * width : 0,
          .line_stride = inputs_last ? width : 1,
          .input_stride = inputs_last ? 1 : width,
          .scaled = operand.scales != nullptr};
}

ResultArguments describe_result(const MutableArrayView& out, const std::optional<ArrayView>& extra,
                                int use) {
  return {.array = describe(out),
          .outputs = out.shape.back(),
          .extra = extra ? use : kNoExtra,
          .extra_array = extra ? describe(*extra) : ArrayArguments{}};
}

const void* address_of(const std::optional<ArrayView>& array) {
  return array ? array->data : nullptr;
}

// What two plain factors are multiplied in: the narrowest type that holds both exactly.
DType common_type(const Backend& backend, const Operand& left, const Operand& right,
                  int64_t depth) {
  constexpr int64_t kDeepestInteger = (int64_t{1} << 31) / (128 * 128) - 1;
  const DType a = left.array.dtype;
  const DType b = right.array.dtype;
  if (!backend.multiplies_narrow_types) return DType::kFloat32;
  // Bare elements fit any of the float types.
  if (left.scales != nullptr && right.scales != nullptr) {
    return a == DType::kInt8 && b == a && depth <= kDeepestInteger ? a : DType::kBFloat16;
  }
  if (left.scales != nullptr) return b;
  return right.scales != nullptr || a == b ? a : DType::kFloat32;
}

int64_t band_height(const Route& route) { return route.kind == Kind::kTiles ? kTile : route.rows; }

int64_t block_width(const Route& route) {
  switch (route.kind) {
    case Kind::kRows: return kLanes;
    case Kind::kFragments: return int64_t{2} * kLanes;
    case Kind::kStages: return route.staging.threads;
    default: return kTile;
  }
}

void launch_product(Job& job, const Route& route, const Resident* weight,
                    const ProductArguments& arguments, const Buffers& at, int64_t slices = 1) {
  Variant variant = weight != nullptr ? weight->variant(route.kind) : Variant{route.kind};
  variant.dtype = route.dtype;
  variant.rows = route.rows;
  variant.span = route.span;
  variant.staging = route.staging;
  std::vector<const void*> buffers{at.left, at.right, at.out, at.extra, at.bands};
  if (route.kind == Kind::kTiles) buffers.insert(buffers.end(), {at.left_scales, at.right_scales});
  const int64_t per_band =
      arguments.sums_over_bands != 0 ? ceil_div(arguments.rows, band_height(route)) : slices;
  job.launch(variant,
             arguments.bands * per_band * ceil_div(arguments.result.outputs, block_width(route)),
             arguments, std::move(buffers));
}

// `out` is where the rows of `arguments` start in the call's result.
void add_finish(Job& job, const ProductCall& call, FinishArguments arguments, const void* sums,
                void* out) {
  arguments.result = describe_result(call.out, call.bias, kAddToEachRow);
  arguments.result.array.aligned = is_aligned(out);
  const int64_t octets = arguments.rows * ceil_div(arguments.columns, kOctet);
  job.launch({Kind::kFinish}, ceil_div(octets, job.threads(Kind::kFinish)), arguments,
             {sums, out, address_of(call.bias)});
}

const void* add_reordering(Job& job, const ProductCall& call) {
  const Geometry& geometry = *call.weight.geometry;
  const ReorderArguments arguments{call.x.shape[0], geometry.columns, geometry.places_at};
  const int64_t lines = geometry.sections_per_matrix() * arguments.rows;
  void* copies = job.queue().allocate(lines * arguments.columns * size_of(call.x.dtype));
  job.launch({Kind::kReorder}, lines * ceil_div(arguments.columns, job.threads(Kind::kReorder)),
             arguments, {call.x.data, call.weight.bytes, copies});
  return copies;
}

const void* add_bands(Job& job, const ArrayView& group_sizes, BandArguments arguments) {
  arguments.groups = group_sizes.shape[0];
  arguments.sizes_dtype = static_cast<int64_t>(group_sizes.dtype);
  void* bands = job.queue().allocate(arguments.bands * int64_t{sizeof(Band)});
  job.launch({Kind::kBands}, 1, arguments, {group_sizes.data, bands, fault_word(job.queue())});
  return bands;
}

// Each panel of outputs is decoded into the same scratch memory, and multiplied before the next.
void add_dense_product(Job& job, const ProductCall& call, const Route& route) {
  const int64_t rows = call.x.shape[0];
  const int64_t depth = call.x.shape[1];
  const int64_t outputs = call.out.shape[1];
  const bool finishes = call.bias || call.out.dtype != route.dtype;
  const int64_t height = finishes ? std::min(route.height, rows) : rows;
  void* decoded = job.queue().allocate(route.panel * depth * size_of(route.dtype));
  void* sums = job.queue().allocate(finishes ? height * route.panel * size_of(DType::kFloat32) : 0);
  for (int64_t first = 0; first < outputs; first += route.panel) {
    const int64_t count = std::min(route.panel, outputs - first);
    add_decode(job, call.weight,
               call.along ? Rectangle{first, count, 0, depth} : Rectangle{0, depth, first, count},
               route.dtype, decoded);
    for (int64_t row = 0; row < rows; row += height) {
      const int64_t size = size_of(call.out.dtype);
      std::byte* out = static_cast<std::byte*>(call.out.data) + row * outputs * size;
      const DenseProduct product{
          .variant = {.kind = Kind::kDense, .dtype = route.dtype},
          .x = static_cast<const std::byte*>(call.x.data) + row * depth * size_of(route.dtype),
          .weights = decoded,
          .across = !call.along,
          .out = finishes ? sums : out + first * size,
          .out_dtype = finishes ? DType::kFloat32 : call.out.dtype,
          .out_stride = finishes ? count : outputs,
          .rows = std::min(height, rows - row),
          .depth = depth,
          .outputs = count};
      job.add(product);
      if (finishes) add_finish(job, call, {1, product.rows, first, count, {}}, sums, out);
    }
  }
}

}  // namespace

void add_product(Job& job, const ProductCall& call, const Route& route) {
  if (route.kind == Kind::kDense) {
    add_dense_product(job, call, route);
    return;
  }
  ProductArguments arguments{};
  arguments.rows = call.x.shape[0];
  arguments.depth = call.x.shape[1];
  arguments.bands = ceil_div(arguments.rows, band_height(route));
  arguments.across = !call.along;
  arguments.left = describe_operand({call.x}, true);
  arguments.weight = describe_weight(*call.weight.geometry);
  arguments.slice = round_up(ceil_div(arguments.depth, route.slices), kStep);
  const bool reorders = call.weight.spec().is_ordered() && route.kind != Kind::kTiles;
  const void* x = reorders ? add_reordering(job, call) : call.x.data;
  if (route.slices == 1) {
    arguments.result = describe_result(call.out, call.bias, kAddToEachRow);
    launch_product(job, route, &call.weight, arguments,
                   {x, call.weight.bytes, call.out.data, address_of(call.bias)});
    return;
  }
  const int64_t slices = ceil_div(arguments.depth, arguments.slice);
  const int64_t outputs = call.out.shape[1];
  void* sums = job.queue().allocate(slices * arguments.rows * outputs * size_of(DType::kFloat32));
  arguments.result = {{static_cast<int64_t>(DType::kFloat32), 1}, outputs, kNoExtra, {}};
  launch_product(job, route, &call.weight, arguments, {x, call.weight.bytes, sums}, slices);
  add_finish(job, call, {slices, arguments.rows, 0, outputs, {}}, sums, call.out.data);
}

void add_gmm(Job& job, const GmmCall& call, const Route& route) {
  const GmmOptions& options = call.options;
  const auto* packed = std::get_if<Resident>(&call.rhs);
  const auto* plain = std::get_if<Operand>(&call.rhs);
  const int64_t rows = call.out.shape[0];
  const int64_t height = band_height(route);

  ProductArguments arguments{};
  arguments.rows = rows;
  arguments.depth = arguments.slice = call.lhs.array.shape[1];
  // Each group that has any rows may end in a short band, and so may the rows after the last.
  arguments.bands = std::min(rows, rows / height + call.group_sizes.shape[0] + 1);
  arguments.listed_bands = 1;
  arguments.left = describe_operand(call.lhs, true);
  arguments.result = describe_result(call.out, options.existing_out, kCopyOtherRows);
  if (packed != nullptr) {
    arguments.across = (packed->spec().axis.value_or(2) == 2) != options.transpose_rhs;
    arguments.weight = describe_weight(*packed->geometry);
  } else {
    arguments.right = describe_operand(*plain, options.transpose_rhs);
  }

  BandArguments cutting{};
  cutting.rows = rows;
  cutting.first_local = options.group_offset;
  cutting.locals = (packed != nullptr ? packed->spec().shape : plain->array.shape)[0];
  cutting.height = height;
  cutting.bands = arguments.bands;
  launch_product(job, route, packed, arguments,
                 {.left = call.lhs.array.data,
                  .right = packed != nullptr ? packed->bytes : plain->array.data,
                  .out = call.out.data,
                  .extra = address_of(options.existing_out),
                  .bands = add_bands(job, call.group_sizes, cutting),
                  .left_scales = call.lhs.scales,
                  .right_scales = packed != nullptr ? nullptr : plain->scales});
}

void add_tgmm(Job& job, const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
              const MutableArrayView& out, const TgmmOptions& options, const Route& route) {
  ProductArguments arguments{};
  arguments.rows = out.shape[1];
  arguments.bands = out.shape[0];
  arguments.listed_bands = 1;
  arguments.sums_over_bands = 1;
  arguments.left = describe_operand({lhs}, !options.transpose_lhs);
  arguments.right = describe_operand({rhs}, false);
  arguments.result = describe_result(out, options.existing_out, kAddToAll);

  BandArguments cutting{};
  cutting.rows = rhs.shape[0];
  cutting.first_local = options.group_offset;
  cutting.locals = cutting.bands = out.shape[0];
  launch_product(job, route, nullptr, arguments,
                 {lhs.data, rhs.data, out.data, address_of(options.existing_out),
                  add_bands(job, group_sizes, cutting)});
}

Route plain_route(const Queue& queue, const Operand& left, const Operand& right, int64_t rows,
                  bool left_across, bool right_across) {
  const DType dtype =
      common_type(queue.backend(), left, right, left.array.shape[left_across ? 0 : 1]);
  const auto copyable = [&](const Operand& operand) {
    const Shape& shape = operand.array.shape;
    return operand.array.dtype == dtype && operand.scales == nullptr &&
           is_aligned(operand.array.data) && shape.back() % kOctet == 0 &&
           *std::max_element(shape.begin(), shape.end()) <= kLongestFastRow;
  };
  return choose_route(
      PlainProblem{&queue.backend(), queue.processor(), dtype, copyable(left) && copyable(right),
                   rows, left_across, right_across},
      forced_route());
}

}  // namespace packmul::detail::gpu
