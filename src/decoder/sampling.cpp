#include "decoder/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "base/memory.h"
#include "format/floats.h"

namespace packmul::detail::lm {
namespace {

constexpr float kLeast = -std::numeric_limits<float>::infinity();
// Scans pass over a block that can't hold what they seek at the cost of one vector kernel.
constexpr int64_t kScanBlock = 256;

// A number in [0, 1), by SplitMix64's mixing function.
double draw(uint64_t seed, uint64_t position) {
  const auto mix = [](uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  };
  return std::ldexp(static_cast<double>(mix(mix(seed) + position * 0x9E3779B97F4A7C15) >> 11), -53);
}

// A token is penalized once, however often it occurs.
void penalize(std::span<float> logits, std::span<const int32_t> history, float penalty,
              float* spare) {
  for (const int32_t id : history) spare[id] = logits[id];
  for (const int32_t id : history) {
    if (!std::isfinite(spare[id])) continue;
    constexpr float kLargest = std::numeric_limits<float>::max();
    logits[id] =
        std::clamp(spare[id] < 0 ? spare[id] * penalty : spare[id] / penalty, -kLargest, kLargest);
  }
}

int64_t find_greatest(const cpu::LayerKernels& kernels, std::span<const float> logits) {
  float best = kLeast;
  int64_t where = 0;
  for (int64_t first = 0; first < std::ssize(logits); first += kScanBlock) {
    const float own =
        kernels.greatest(&logits[first], std::min(kScanBlock, std::ssize(logits) - first));
    if (std::isnan(own) || own > best) {
      best = own;
      where = first;
    }
  }
  if (!std::isfinite(best)) return kNoToken;
  return std::find(logits.begin() + where, logits.end(), best) - logits.begin();
}

// Calls `visit(id)`, in order, for at least those whose value is `floor()` or more.
template <class Floor, class Visit>
void scan(const cpu::LayerKernels& kernels, std::span<const float> values, const Floor& floor,
          const Visit& visit) {
  for (int64_t first = 0; first < std::ssize(values); first += kScanBlock) {
    const int64_t end = std::min<int64_t>(first + kScanBlock, std::ssize(values));
    if (kernels.greatest(&values[first], end - first) < floor()) continue;
    for (int64_t id = first; id < end; ++id) visit(id);
  }
}

// Where k is the size of `heap`.
float kth_greatest(const cpu::LayerKernels& kernels, std::span<const float> logits,
                   std::span<float> heap) {
  std::fill(heap.begin(), heap.end(), kLeast);
  const auto least = [&] { return heap.front(); };
  scan(kernels, logits, least, [&](int64_t id) {
    if (logits[id] <= least()) return;
    std::pop_heap(heap.begin(), heap.end(), std::greater());
    heap.back() = logits[id];
    std::push_heap(heap.begin(), heap.end(), std::greater());
  });
  return least();
}

// The least of the greatest `weights` that together reach `wanted`. It reorders them.
float least_of_nucleus(std::span<float> weights, double wanted) {
  while (weights.size() > 1) {
    const size_t half = weights.size() / 2;
    std::nth_element(weights.begin(), weights.begin() + half, weights.end(), std::greater());
    const double upper = std::accumulate(weights.begin(), weights.begin() + half, 0.0);
    if (upper >= wanted) {
      weights = weights.first(half);
    } else {
      weights = weights.subspan(half);
      wanted -= upper;
    }
  }
  return weights.front();
}

}  // namespace

int32_t choose_token(const cpu::LayerKernels& kernels, std::span<float> logits,
                     std::span<const int32_t> history, const Sampling& sampling) {
  const int64_t count = std::ssize(logits);
  thread_local Buffer<float> buffer;
  float* spare = buffer.reserve(count);
  if (sampling.repetition_penalty != 1)
    penalize(logits, history, sampling.repetition_penalty, spare);
  const int64_t likeliest = find_greatest(kernels, logits);
  const float gain = 1 / sampling.temperature;
  if (likeliest == kNoToken || std::isinf(gain)) return static_cast<int32_t>(likeliest);

  if (sampling.top_k > 0 && sampling.top_k < count) {
    const float kth = kth_greatest(kernels, logits, {spare, static_cast<size_t>(sampling.top_k)});
    for (float& logit : logits) logit = logit < kth ? kLeast : logit;
  }
  // From here on they are weights, of which the greatest is 1.
  double total = kernels.exponentiate(logits.data(), logits[likeliest], gain, count, logits.data());
  float least = sampling.min_p;
  if (sampling.top_p < 1) {
    // Those below this are together too light to reach into the nucleus.
    const auto light = static_cast<float>((1 - sampling.top_p) * total / (2.0 * count));
    float* end = std::copy_if(logits.begin(), logits.end(), spare,
                              [&](float weight) { return weight >= light; });
    least = std::max(least, least_of_nucleus({spare, end}, sampling.top_p * total));
  }

  // The draw walks the tokens in order of id, so it does not depend on how ties were sorted.
  const auto floor = [&] { return std::max(least, std::numeric_limits<float>::min()); };
  const auto kept = [&](int64_t id) { return logits[id] >= least ? logits[id] : 0.0F; };
  total = 0;
  scan(kernels, logits, floor, [&](int64_t id) { total += kept(id); });
  const double target = draw(sampling.seed, history.size()) * total;
  double passed = 0;
  int64_t chosen = kNoToken;
  scan(
      kernels, logits, [&] { return chosen == kNoToken ? floor() : kInfinity; },
      [&](int64_t id) {
        passed += kept(id);
        if (passed > target && chosen == kNoToken) chosen = id;
      });
  return static_cast<int32_t>(chosen == kNoToken ? likeliest : chosen);
}

int32_t choose_and_score(const cpu::LayerKernels& kernels, std::span<float> logits,
                         std::span<const int32_t> history, const Sampling& sampling,
                         int64_t alternatives, std::vector<Scored>& scores) {
  const int64_t count = std::ssize(logits);
  thread_local Buffer<float> buffer;
  float* spare = buffer.reserve(count);
  std::copy(logits.begin(), logits.end(), spare);
  const int32_t token = choose_token(kernels, {spare, logits.size()}, history, sampling);
  if (token == kNoToken) return token;

  const float most = kernels.greatest(logits.data(), count);
  const float log_total = std::log(kernels.exponentiate(logits.data(), most, 1, count, spare));
  const auto scored = [&](int64_t id) {
    return Scored{static_cast<int32_t>(id), logits[id] - most - log_total};
  };
  scores = {scored(token)};
  for (int64_t i = 0; i < alternatives; ++i) {
    const int64_t id = find_greatest(kernels, logits);
    if (id == kNoToken) break;
    scores.push_back(scored(id));
    logits[id] = kLeast;
  }
  return token;
}

}  // namespace packmul::detail::lm
