// The C++ interface to CUDA. tests/gpu/ tests the kernels, and runs this on its emulator.
#include "cuda/queue.h"
#include "declarations.h"

namespace packmul::test {
namespace {

using detail::gpu::download;
using detail::gpu::upload;

// It is only for copying arrays, which a user would do with CUDA's own calls.
class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("PACKMUL_TEST_CUDA") == nullptr) {  // NOLINT(concurrency-mt-unsafe)
      GTEST_SKIP() << "set PACKMUL_TEST_CUDA=1 on a machine with a GPU";
    }
    queue = std::make_unique<detail::cuda::StreamQueue>(stream);
  }

  MutableArrayView empty(const Shape& shape) const {
    return {queue->allocate(element_count(shape) * 4), DType::kFloat32, shape};
  }

  void expect_near(const MutableArrayView& actual, const Array& expected) const {
    const auto got = to_floats(download(*queue, {actual.data, actual.dtype, actual.shape}).view());
    const auto wanted = to_floats(expected.view());
    for (size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], wanted[i], 1e-4) << "at " << i;
  }

  cuda::Stream stream;
  std::unique_ptr<detail::cuda::StreamQueue> queue;
};

TEST_F(Cuda, QuantizesAndMultipliesLikeTheCpu) {
  const Array w = gaussian({40, 128}, 1);
  const Array x = gaussian({3, 128}, 2);
  const QuantizedTensor q = quantize(w.view(), "nf4");
  const Array expected(DType::kFloat32, {3, 40});
  linear(x.view(), q, expected.mutable_view());

  const cuda::QuantizedTensor made = cuda::quantize(stream, upload(*queue, w.view()), "nf4");
  EXPECT_EQ(std::memcmp(made.to_host(stream).packed().at(0), q.packed().at(0), q.nbytes()), 0);
  EXPECT_EQ(cuda::plan(made, 3, DType::kFloat32).kernel, "rows");
  for (const cuda::QuantizedTensor& there : {made, cuda::QuantizedTensor(q, stream)}) {
    const MutableArrayView out = empty({3, 40});
    cuda::linear(stream, upload(*queue, x.view()), there, out);
    expect_near(out, expected);
  }
}

TEST_F(Cuda, ReadsScalesHoweverTheyAreDeclared) {
  const Array x = gaussian({1, 1104}, 1);
  // A whole panel and a narrow one, which are read in different ways.
  std::vector<detail::Parts> weights{ordered({21, 1104}, 21)};
  for (const Declaration& each : declarations()) weights.push_back(each.random({21, 1104}));
  for (size_t i = 0; i < weights.size(); ++i) {
    SCOPED_TRACE(i);
    const QuantizedTensor q = detail::pack(weights[i]);
    const Array expected(DType::kFloat32, {1, 21});
    linear(x.view(), q, expected.mutable_view());
    const ArrayView bytes{resident_bytes(q).data(), DType::kUInt8, {q.nbytes()}};
    const MutableArrayView out = empty({1, 21});
    cuda::linear(stream, upload(*queue, x.view()),
                 cuda::borrow(TensorSpec(q), upload(*queue, bytes).data, 0), out);
    expect_near(out, expected);
  }
}

TEST_F(Cuda, BadGroupSizesAreThrownLater) {
  const Array sizes(DType::kInt32, {2});
  sizes.data<int32_t>()[0] = 2;
  sizes.data<int32_t>()[1] = 2;
  cuda::gmm(stream, upload(*queue, gaussian({3, 8}, 1).view()),
            upload(*queue, gaussian({2, 8, 8}, 2).view()), upload(*queue, sizes.view()),
            empty({3, 8}));
  EXPECT_THROW(cuda::synchronize(stream), Error);
  EXPECT_NO_THROW(cuda::synchronize(stream));
}

TEST_F(Cuda, RefusesAnotherDeviceAndMisalignedArrays) {
  const cuda::QuantizedTensor q(quantize(gaussian({4, 64}, 1).view(), "nf4"), stream);
  MutableArrayView out = empty({4, 64});
  EXPECT_THROW(cuda::dequantize({.device = 1}, q, out), Error);
  out.data = static_cast<std::byte*>(out.data) + 2;
  EXPECT_THROW(cuda::dequantize(stream, q, out), Error);
}

}  // namespace
}  // namespace packmul::test
