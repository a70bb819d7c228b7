// The resident order and the layouts lose nothing, and bad tensors get no further than the checks.
#include "base/check.h"
#include "declarations.h"
#include "layout/bitstream.h"
#include "layout/json.h"

namespace packmul::test {
namespace {

using Storage = EachFormat;

TensorViews views_of(const Tensors& tensors) {
  TensorViews views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  return views;
}

TEST_P(Storage, PackingIsLossless) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    Shape shape(1 + random() % 4);
    for (int64_t& length : shape) length = static_cast<int64_t>(random() % 20);
    if (trial % 10 == 0) shape = {18, 2 * detail::kPiece + 3};
    const int axis = static_cast<int>(random() % (shape.size() + 1));
    const detail::Parts parts(
        detail::make_spec("test", format(), shape, kFloatTypes[trial % 3], 1 + random() % 70,
                          usable(axis < std::ssize(shape) ? std::optional(axis) : std::nullopt)));
    const auto fill = [&](const Array& array, int bits) {
      std::generate_n(array.data<uint8_t>(), array.nbytes(),
                      [&] { return random() % (1 << std::min(bits, 8)); });
    };
    fill(parts.codes, format().bits);
    for (const auto field : detail::kFields) fill(parts[field], parts.spec.numbers(field).bits);
    const Tensors saved = to_tensors(detail::pack(parts), "packmul");
    const detail::Parts back = detail::unpack(from_tensors("packmul", views_of(saved)).packed());
    ASSERT_TRUE(same_bytes(back.codes, parts.codes)) << trial;
    for (const auto field : detail::kFields) {
      ASSERT_TRUE(same_bytes(back[field], parts[field])) << trial;
    }
  }
}

TEST_P(Storage, HoldsLittleMoreThanCodesAndScales) {
  for (const Shape& shape : {Shape{1, 4096}, Shape{33, 576}}) {
    const QuantizedTensor q = quantize(gaussian(shape, 1).view(), format().name);
    const detail::Parts parts = detail::unpack(q.packed());
    int64_t allowed = element_count(shape) * format().bits / 8 + 2 * detail::kLineBytes;
    for (const auto field : detail::kFields) {
      const auto [dtype, bits, lengths] = parts.spec.numbers(field);
      if (bits == 0) continue;
      // Each field is padded to a line, and each row of short numbers to a word.
      allowed +=
          element_count(lengths) * bits / 8 + detail::kLineBytes + (bits < 8 ? 4 * shape[0] : 0);
    }
    EXPECT_LE(q.nbytes(), allowed);
  }
}

// Gives the layouts that hold `q`.
std::string check_layouts(const QuantizedTensor& q) {
  const ImportOptions options{q.format().name, q.group_size(), q.shape()};
  std::string holders;
  for (const std::string_view layout : layouts()) {
    SCOPED_TRACE(layout);
    Tensors tensors;
    const std::string refusal = error_of([&] { tensors = to_tensors(q, layout); });
    if (tensors.empty()) {
      const bool for_order =
          q.packed().spec().is_ordered() && refusal.find("order") != std::string::npos;
      EXPECT_TRUE(for_order || refusal.find(q.format().name) != std::string::npos) << refusal;
      continue;
    }
    holders += detail::concat(holders.empty() ? "" : " ", layout);
    const QuantizedTensor back = from_tensors(layout, views_of(tensors), options);
    EXPECT_TRUE(same_bytes(back.codes(), q.codes()));
    EXPECT_TRUE(same_bits(to_floats(back.scales().view()), to_floats(q.scales().view())));
    EXPECT_TRUE(same_bits(values_of(back), values_of(q)));

    for (const auto& [name, tensor] : tensors) {
      if (name == "weight.quant_map") continue;  // which bitsandbytes does not read either
      TensorViews shorter = views_of(tensors);
      Shape& shape = shorter[name].shape;
      shape = shape.empty() ? Shape{0} : shape;
      shape[0] -= shape[0] > 0 ? 1 : 0;
      EXPECT_THROW(from_tensors(layout, shorter, options), Error) << name;
    }
  }
  return holders;
}

TEST_P(Storage, LayoutsRoundTripAndRefuseAnyDamagedTensor) {
  const bool whole_rows = format().family == Family::kInteger;
  const std::string holders = check_layouts(quantize(
      gaussian({32, 256}, 1, DType::kBFloat16).view(), format().name,
      {.group_size = whole_rows ? kWholeRow : std::min<int64_t>(format().default_group_size, 64),
       .double_quant = format().family == Family::kCodebook}));
  EXPECT_EQ(holders.find("gguf") != std::string::npos,
            format().family >= Family::kGgml || format().name == "mxfp4");
}

TEST(OurLayout, WhatOnlyVersionTwoHoldsGoesOnlyWhereItIsUnderstood) {
  const Array w = gaussian({32, 256}, 1);
  const auto holders = [](const QuantizedTensor& q) {
    EXPECT_TRUE(TensorSpec(q).text().starts_with(R"({"version": 2,)"));
    return check_layouts(q);
  };
  EXPECT_EQ(holders(quantize(w.view(), "affine4", {.zero_point = true})),
            "packmul gptq gptq_v2 awq compressed-tensors");
  EXPECT_EQ(holders(quantize(w.view(), "int3", {.scale_dtype = DType::kFloat16})),
            "packmul gptq gptq_v2 compressed-tensors");
  EXPECT_EQ(holders(detail::pack(ordered({32, 256}, 32))),
            "packmul gptq gptq_v2 compressed-tensors");
  EXPECT_EQ(holders(detail::pack(ordered({32, 256}, 16))), "packmul");
}

TEST_P(Storage, ABorrowedTensorReadsItsOwnersBytes) {
  const QuantizedTensor q = quantize(gaussian({19, 100}, 1).view(), format().name);
  std::vector<std::byte> kept(resident_bytes(q).begin(), resident_bytes(q).end());
  const TensorSpec spec(TensorSpec(q).text());
  const QuantizedTensor view = borrow(spec, kept);
  EXPECT_EQ(resident_bytes(view).data(), kept.data());
  EXPECT_TRUE(same_bytes(view.codes(), q.codes()));
  kept.resize(kept.size() + 4);
  EXPECT_THROW(borrow(spec, kept), Error);
  EXPECT_THROW(borrow(spec, std::span(kept).subspan(1, spec.nbytes())), Error);
}

INSTANTIATE_TEST_SUITE_P(, Storage, testing::ValuesIn(format_names()), EachFormat::name);

TEST(OurLayout, RefusesWhatALaterVersionMightMean) {
  const QuantizedTensor q = quantize(gaussian({2, 64}, 1).view(), "nf4");
  const std::string text = TensorSpec(q).text();
  EXPECT_TRUE(text.starts_with(R"({"version": 1,)"));
  // One key that nothing has, and one that another format has.
  for (const std::string key : {"order", "scale_dtype"}) {
    const std::string longer = R"({")" + key + R"(": "float32", )" + text.substr(1);
    EXPECT_NE(error_of([&] { TensorSpec{longer}; }).find(key), std::string::npos);
  }
  for (const std::string name : {"weight.order", "weight.offsets"}) {
    Tensors tensors = to_tensors(q, "packmul");
    tensors[name] = tensors["weight.scales"];
    EXPECT_NE(error_of([&] { from_tensors("packmul", views_of(tensors)); }).find(name),
              std::string::npos);
  }
}

TEST(Bitstream, IsLittleEndian) {
  const std::array<uint8_t, 8> codes{0, 1, 2, 3, 4, 5, 6, 7};
  const Array packed =
      detail::pack_bits(Array({codes.data(), DType::kUInt8, {8}}), 3, DType::kUInt32);
  EXPECT_EQ(packed.data<uint32_t>()[0], 0xFAC688U);
}

TEST(Json, WritesNumbersAsPythonDoes) {
  const Array text = detail::RecordWriter()
                         .add("a", 2.0)
                         .add("b", 9.5e-05)
                         .add("c", 1e16)
                         .add("d", 0.0001)
                         .finish();
  EXPECT_EQ(std::string(text.data<char>(), text.size()),
            R"({"a": 2.0, "b": 9.5e-05, "c": 1e+16, "d": 0.0001})");
  EXPECT_EQ(detail::Record("test", text.view()).number("b"), 9.5e-05);
}

TEST(Json, RefusesWhatIsMalformed) {
  for (const std::string_view text :
       {"", "{", "[]", R"({"a")", R"({"a": })", R"({"a": 1,})", R"({"a": [1.5]})",
        R"({"a": [[1]]})", R"({"a": "b)", R"({"a": 1} x)", R"({"a": 1e999})",
        R"({"a": [99999999999999999999]})"}) {
    EXPECT_THROW(detail::Record("test", {text.data(), DType::kUInt8, {std::ssize(text)}}), Error)
        << text;
  }
}

}  // namespace
}  // namespace packmul::test
