// A kernel's source is the back end's thin layer, the variant's constants, the kernel's own files
// and an entry point. A format reaches it only as constants taken from its one declaration.
#include <algorithm>
#include <array>
#include <cstddef>
#include <set>
#include <sstream>

#include "base/check.h"
#include "encode/brevitas.h"
#include "gpu/embedded.h"
#include "gpu/variant.h"

namespace packmul::detail::gpu {
namespace {

struct KindFacts {
  std::string_view name;
  int threads;
  std::string_view buffers;  // 'r' for each that it only reads, and 'w' for the others
};

// In the order of Kind.
constexpr std::array<KindFacts, 13> kKinds{{
    {"rows", 128, "rrwrr"},
    {"tiles", 128, "rrwrrrr"},
    {"bands", 128, "rww"},
    {"decode", 128, "rw"},
    {"embedding", 128, "rrww"},
    {"fragments", 256, "rrwrr"},
    {"finish", 256, "rwr"},
    {"encode", 128, "rwwrw"},
    {"brevitas_gradient", 64, "rrww"},
    {"pack", 128, "rw"},
    {"peak", 256, "rw"},
    {"mean", 32, "rww"},
    {"dense", 0, ""},
}};

const KindFacts& facts_of(Kind kind) { return kKinds.at(static_cast<size_t>(kind)); }

struct EncoderFacts {
  Encoder* function;
  std::string_view name;
  std::string_view file;
};

constexpr std::array<EncoderFacts, 12> kEncoders{{
    {encode_affine_mlx, "encode_affine_mlx", "affine"},
    {encode_affine_metal, "encode_affine_metal", "affine"},
    {encode_affine_torchao, "encode_affine_torchao", "affine"},
    {encode_absmax, "encode_absmax", "symmetric"},
    {encode_aqt, "encode_aqt", "symmetric"},
    {encode_codebook, "encode_codebook", "bitsandbytes"},
    {encode_mx_ocp, "encode_mx_ocp", "microscaling"},
    {encode_mx_mlx, "encode_mx_mlx", "microscaling"},
    {encode_nvfp4_torchao, "encode_nvfp4_torchao", "microscaling"},
    {encode_nvfp4_mlx, "encode_nvfp4_mlx", "microscaling"},
    {encode_brevitas, "encode_brevitas", "brevitas"},
    {simulate_brevitas, "simulate_brevitas", "brevitas"},
}};

// In the order of ScaleType.
constexpr std::array<std::string_view, 6> kScaleNames{"f32",  "f16",  "bf16",
                                                      "e8m0", "e4m3", "nested"};

class Writer {
 public:
  Writer() { text_.imbue(std::locale::classic()); }

  template <class... Pieces>
  void line(const Pieces&... pieces) {
    (text_ << ... << pieces) << '\n';
  }

  /// Copies a file, with each of ours that it includes, once. The others are the host's, which the
  /// thin layer stands in for. Everything lands in one namespace.
  void include(std::string_view path) {
    if (!included_.emplace(path).second) return;
    constexpr std::string_view kOurs = "#include \"";
    std::istringstream file{std::string(embedded_file(path))};
    for (std::string each; std::getline(file, each);) {
      if (each.starts_with(kOurs)) {
        include(each.substr(kOurs.size(), each.rfind('"') - kOurs.size()));
      } else if (!each.starts_with("#include") && each != "#pragma once" &&
                 each.find("namespace packmul") == std::string::npos) {
        line(each);
      }
    }
  }

  template <class T>
  void constant(std::string_view name, T value) {
    line("PACKMUL_CONSTANT ", std::is_same_v<T, bool> ? "bool " : "int ", name, " = ",
         static_cast<int64_t>(value), ";");
  }

  template <class Entry>
  void table(std::string_view name, int size, const Entry& entry) {
    text_ << "PACKMUL_TABLE uint32_t " << name << "[" << size << "] = {";
    for (int i = 0; i < size; ++i) text_ << (i % 8 == 0 ? "\n  " : " ") << entry(i) << "U,";
    line("};");
  }

  std::string finish() const { return text_.str(); }

 private:
  std::ostringstream text_;
  std::set<std::string, std::less<>> included_;
};

void write_variant(Writer& out, const Variant& variant) {
  out.constant("kFloat32", DType::kFloat32);
  out.constant("kFloat16", DType::kFloat16);
  out.constant("kBFloat16", DType::kBFloat16);
  out.constant("kInt8", DType::kInt8);
  out.constant("kInt32", DType::kInt32);
  out.constant("kThreads", variant.threads());
  out.constant("kDType", variant.dtype);
  out.constant("kRows", variant.rows);
  out.constant("kSpan", variant.span);
  out.constant("kPacked", variant.format != nullptr);
}

void write_format(Writer& out, const Format& format) {
  const bool is_signed = format.element == Element::kSigned;
  const bool is_integer = is_signed || format.element == Element::kUnsigned;
  out.constant("kBits", format.bits);
  out.constant("kIsInteger", is_integer);
  out.constant("kIsListed", format.element == Element::kListed);
  out.constant("kZero", is_signed ? 1 << (format.bits - 1) : 0);
  out.constant("kHasOffset", format.has_offset());
  // The step of mxint4 and mxint8 is a negative power of two, and that of the others is 1.
  out.line("PACKMUL_CONSTANT float kUnit = 1.0F / ", is_signed ? 1 / format.table[1] : 1, ";");
  out.table("kTable", 1 << format.bits, [&](int code) { return bits_of(format.table[code]); });
}

void write_scale_type(Writer& out, ScaleType type) {
  using enum ScaleType;
  const bool has_table = type == kE4M3 || type == kNested;
  out.constant("kScaleBytes", type == kFloat32 ? 4 : type == kFloat16 || type == kBFloat16 ? 2 : 1);
  out.constant("kScaleDType", type == kFloat16 ? DType::kFloat16 : DType::kBFloat16);
  out.constant("kScaleIsPower", type == kE8M0);
  out.constant("kScaleIsNested", type == kNested);
  out.constant("kTensorScaleAt", offsetof(Constants, tensor_scale));
  out.constant("kNestedOffsetAt", offsetof(Constants, nested_offset));
  out.table("kScaleTable", has_table ? 256 : 1, [&](int code) {
    return bits_of(type == kE4M3 ? from_e4m3(static_cast<uint8_t>(code)) : dynamic_table()[code]);
  });
}

void write_encoding(Writer& out, const Format& format) {
  out.constant("kFamily", format.family);
  out.constant("kElement", format.element);
  out.constant("kExponentBits", format.exponent_bits);
  out.constant("kLargest", bits_of(format.largest));
  const Codebook* book = format.family == Family::kCodebook ? &codebook_of(format) : nullptr;
  const int size = book != nullptr ? book->size : 1;
  out.table("kCodesInOrder", size,
            [&](int i) { return book != nullptr ? int{book->codes[i]} : 0; });
  out.table("kMidpoints", size,
            [&](int i) { return book != nullptr ? bits_of(book->midpoints[i]) : 0; });
}

void write_encoder(Writer& out, const EncoderFacts& encoder) {
  out.include("cuda/kernel/groups.h");
  out.include(concat("encode/", encoder.file, ".cpp"));
  out.line(
      "INLINE Scaling encode_group(const Encoding& encoding, const Group& group, uint8_t* codes) "
      "{");
  out.line("  return ", encoder.name, "(encoding, group, codes);\n}");
}

void write_entry(Writer& out, const Variant& variant, Backend backend) {
  const bool cuda = backend == Backend::kCuda;
  const std::string_view buffers = facts_of(variant.kind).buffers;
  if (cuda) {
    // Up to 16 rows wait on memory, so their registers must leave room for a second block.
    const int blocks = variant.kind == Kind::kFragments && variant.rows <= 16 ? 2 : 1;
    out.line("extern \"C\" __global__ void __launch_bounds__(packmul::kThreads, ", blocks, ") ",
             variant.name(), "(");
    out.line("    const __grid_constant__ packmul::Arguments arguments,");
  } else {
    out.line("kernel void ", variant.name(), "(");
    out.line("    const constant packmul::Arguments& arguments [[buffer(0)]],");
  }
  std::string passed;
  for (size_t i = 1; i <= buffers.size(); ++i) {
    const char* access = buffers[i - 1] == 'r' ? "    const " : "    ";
    if (cuda) {
      out.line(access, "uint8_t* __restrict__ buffer", i, i < buffers.size() ? "," : ") {");
    } else {
      out.line(access, "device uint8_t* buffer", i, " [[buffer(", i, ")]],");
    }
    passed += concat(", buffer", i);
  }
  if (cuda) {
    out.line("  __shared__ packmul::Shared shared;");
    out.line(
        "  const packmul::Thread self = {blockIdx.x, int(threadIdx.x), int(threadIdx.x / 32)};");
  } else {
    out.line("    uint block [[threadgroup_position_in_grid]],");
    out.line("    uint index [[thread_index_in_threadgroup]],");
    out.line("    uint warp [[simdgroup_index_in_threadgroup]]) {");
    out.line("  threadgroup packmul::Shared shared;");
    out.line("  const packmul::Thread self = {int64_t(block), int(index), int(warp)};");
  }
  out.line("  packmul::run(self, shared, arguments", passed, ");\n}");
}

}  // namespace

std::string_view backend_name(Backend backend) {
  return backend == Backend::kCuda ? "cuda" : "metal";
}

std::string_view kind_name(Kind kind) { return facts_of(kind).name; }

int Variant::threads() const { return facts_of(kind).threads; }

std::string Variant::name() const {
  const bool multiplies = kind == Kind::kRows || kind == Kind::kTiles || kind == Kind::kFragments ||
                          kind == Kind::kDense;
  std::string name =
      concat("packmul_",
             encoder < 0 || kind != Kind::kEncode ? kind_name(kind) : kEncoders.at(encoder).name);
  if (format != nullptr) name += concat("_", format->name);
  if (scale_type != ScaleType::kFloat32)
    name += concat("_", kScaleNames.at(static_cast<size_t>(scale_type)));
  if (multiplies) name += concat("_", dtype);
  if (rows > 0) name += concat("_r", rows, "_s", span);
  return name;
}

int find_encoder(Encoder* encoder) {
  const auto* found =
      std::find_if(kEncoders.begin(), kEncoders.end(),
                   [&](const EncoderFacts& each) { return each.function == encoder; });
  return found == kEncoders.end() ? -1 : static_cast<int>(found - kEncoders.begin());
}

std::string source_of(const Variant& variant, Backend backend) {
  const std::string folder = concat(backend_name(backend), "/kernel/");
  const Format& format = variant.format != nullptr ? *variant.format : formats().front();
  Writer out;
  if (backend == Backend::kMetal)
    out.line("#include <metal_stdlib>\n#include <metal_simdgroup_matrix>");
  out.include(folder + "layer.h");
  out.line("namespace packmul {");
  write_variant(out, variant);
  write_format(out, format);
  write_scale_type(out, variant.scale_type);
  if (variant.encoder >= 0 || variant.kind == Kind::kMean) write_encoding(out, format);
  if (variant.encoder >= 0) write_encoder(out, kEncoders.at(variant.encoder));
  if (variant.kind == Kind::kTiles) out.include(folder + "square.h");
  out.include(concat(variant.kind <= Kind::kEmbedding ? "gpu/kernel/" : folder,
                     kind_name(variant.kind), ".h"));
  out.line("}  // namespace packmul");
  write_entry(out, variant, backend);
  return out.finish();
}

}  // namespace packmul::detail::gpu
