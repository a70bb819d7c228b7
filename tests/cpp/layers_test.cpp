// The kernels between a model's products, and sampling, on every instruction set.
#include <cmath>
#include <numbers>
#include <set>

#include "cpu/kernels.h"
#include "support.h"

namespace packmul::test {
namespace {

namespace cpu = detail::cpu;
using detail::kInfinity;
using detail::kNaN;

const cpu::LayerKernels& kernels() { return cpu::active_kernels().layers; }

// From -limit to limit, in a count that no vector divides, and ending at an unmapped page.
GuardedArray sweep(float limit) {
  std::vector<float> values(1001);
  for (size_t i = 0; i < values.size(); ++i) values[i] = limit * (static_cast<float>(i) / 500 - 1);
  return GuardedArray(from_floats(values, {1001}));
}

float* data(const GuardedArray& array) { return static_cast<float*>(array.out.data); }

TEST(Layers, ExponentialsAreCloseAndNeverSubnormal) {
  const std::vector<float> x = to_floats(sweep(60).view());
  for_each_isa([&] {
    const GuardedArray y = sweep(60);
    double sum = 0;
    const float total = kernels().exponentiate(data(y), 60, 1, 1001, data(y));
    for (size_t i = 0; i < x.size(); ++i) {
      const double expected = x[i] - 60 < -64 ? 0 : std::exp(double{x[i] - 60});
      ASSERT_NEAR(data(y)[i], expected, 3e-7 * expected) << x[i];
      sum += expected;
    }
    EXPECT_NEAR(total, sum, 1e-6 * sum);
  });
}

TEST(Layers, ActivationsFollowTheirDefinitions) {
  const std::vector<std::pair<cpu::Curve, double (*)(double)>> curves{
      {cpu::Curve::kSilu, [](double x) { return x / (1 + std::exp(-x)); }},
      {cpu::Curve::kGelu, [](double x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); }},
      {cpu::Curve::kGeluTanh,
       [](double x) {
         const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
         return x / 2 * (1 + std::tanh(inner));
       }},
      {cpu::Curve::kRelu, [](double x) { return std::max(x, 0.0); }}};
  for_each_isa([&] {
    for (const auto& [curve, definition] : curves) {
      for (const float limit : {6.0F, 1e4F}) {
        const GuardedArray x = sweep(limit);
        const GuardedArray y = sweep(1);
        data(x)[0] = kNaN;
        kernels().activate({curve, 1, kInfinity, 0, 1}, data(x), nullptr, 1001, data(y));
        EXPECT_TRUE(std::isnan(data(y)[0]));
        for (int i = 1; i < 1001; ++i) {
          ASSERT_NEAR(data(y)[i], definition(data(x)[i]), 4e-7 * std::abs(data(x)[i]));
        }
      }
    }
  });
}

TEST(Layers, AlternatingGatesAreClampedInPlace) {
  const std::vector<float> x = to_floats(sweep(4).view());
  for_each_isa([&] {
    const GuardedArray y = sweep(4);
    float* gates = data(y) + 1;
    kernels().activate({cpu::Curve::kSilu, 1.7F, 2, 1, 2}, gates, gates + 1, 500, gates);
    for (int i = 0; i < 500; ++i) {
      const double gate = std::min(x[2 * i + 1], 2.0F);
      const double up = std::clamp(x[2 * i + 2], -2.0F, 2.0F);
      ASSERT_NEAR(gates[i], gate / (1 + std::exp(-1.7 * gate)) * (up + 1), 2e-6);
    }
  });
}

TEST(Layers, ALayerNormIgnoresALargeMean) {
  const std::vector<float> gains(1001, 2);
  const std::vector<float> biases(1001, 5);
  for_each_isa([&] {
    const GuardedArray x = sweep(1);
    for (int i = 0; i < 1001; ++i) data(x)[i] += 100;
    kernels().normalize(data(x), {gains.data(), biases.data(), 1001, 0, true}, data(x));
    EXPECT_NEAR(data(x)[1000], 5 + 2 / std::sqrt(0.334), 1e-3);
    EXPECT_NEAR(data(x)[500], 5, 1e-3);
  });
}

TEST(Layers, SamplingKeepsExactlyWhatItsRulesAllow) {
  // Shares of 0.4, 0.3, 0.2 and 0.1, far apart.
  std::vector<float> logits(700, -kInfinity);
  const std::vector<int32_t> ids{699, 3, 256, 255};
  for (int i = 0; i < 4; ++i) logits[ids[i]] = std::log(static_cast<float>(4 - i)) + 1;
  const auto drawn = [&](lm::Sampling sampling, std::span<const int32_t> history = {}) {
    std::set<int32_t> seen;
    for (sampling.seed = 0; sampling.seed < 100; ++sampling.seed) {
      seen.insert(lm::sample(logits, history, sampling));
    }
    return seen;
  };
  const auto best = [&](int count) { return std::set(ids.begin(), ids.begin() + count); };
  for_each_isa([&] {
    EXPECT_EQ(drawn({}), best(1));
    EXPECT_EQ(drawn({.temperature = 1}), best(4));
    EXPECT_EQ(drawn({.temperature = 1e-42F}), best(1));
    EXPECT_EQ(drawn({.temperature = 1e30F, .top_k = 2}), best(2));
    EXPECT_EQ(drawn({.temperature = 1, .top_p = 0}), best(1));
    EXPECT_EQ(drawn({.temperature = 1, .top_p = 0.69F}), best(2));
    EXPECT_EQ(drawn({.temperature = 1, .top_p = 0.71F}), best(3));
    EXPECT_EQ(drawn({.temperature = 1, .top_k = 3, .top_p = 0.71F}), best(2));
    EXPECT_EQ(drawn({.temperature = 1, .min_p = 0.4F}), best(3));
    // Once is enough to put it second, and twice would put it last.
    EXPECT_EQ(
        drawn({.repetition_penalty = 1.3F, .temperature = 1, .top_k = 2}, std::array{699, 699}),
        best(2));
    EXPECT_EQ(drawn({.repetition_penalty = 1.3F}, std::array{699}), std::set{3});
    EXPECT_EQ(drawn({.repetition_penalty = 1e-39F, .temperature = 1}, std::array{3}), std::set{3});
  });
  logits[0] = kNaN;
  EXPECT_EQ(lm::sample(logits, {}, {}), lm::kNoToken);
}

}  // namespace
}  // namespace packmul::test
