#include "decoder.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "decoder/checks.h"
#include "interruptible.h"
#include "model.h"
#include "packmul/decoder.h"

namespace packmul::bindings {
namespace {

using Tokens = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Feeds = std::vector<std::tuple<lm::Cache*, Tokens, int64_t>>;

struct Decoder {
  explicit Decoder(const nb::dict& description) : core(read_model(description, held)) {}

  std::vector<Input> held;
  lm::Decoder core;
};

std::span<const int32_t> span_of(const Tokens& tokens) { return {tokens.data(), tokens.size()}; }

std::vector<lm::Feed> feeds_of(const Feeds& given) {
  std::vector<lm::Feed> feeds;
  for (const auto& [cache, tokens, outputs] : given) {
    feeds.push_back({cache, span_of(tokens), outputs});
  }
  return feeds;
}

}  // namespace

void bind_decoder(nb::module_& m) {
  using namespace nb::literals;
  using Unlocked = nb::call_guard<Interruptible>;

  nb::class_<lm::Sampling>(m, "Sampling")
      .def(
          "__init__",
          [](lm::Sampling* self, float repetition_penalty, float temperature, int64_t top_k,
             float top_p, float min_p, uint64_t seed) {
            const lm::Sampling sampling{repetition_penalty, temperature, top_k, top_p, min_p, seed};
            detail::lm::check_sampling(sampling);
            new (self) lm::Sampling(sampling);
          },
          "repetition_penalty"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "seed"_a);

  nb::class_<lm::Cache>(m, "Cache")
      .def("copy", [](const lm::Cache& cache) { return cache; })
      .def_prop_ro("length", [](const lm::Cache& cache) { return cache.tokens().size(); })
      .def(
          "common_prefix",
          [](const lm::Cache& cache, const Tokens& tokens) {
            const auto own = cache.tokens();
            const auto other = span_of(tokens);
            return std::mismatch(own.begin(), own.end(), other.begin(), other.end()).first -
                   own.begin();
          },
          "tokens"_a)
      .def("truncate", &lm::Cache::truncate, "length"_a)
      .def(
          "read",
          [](const lm::Cache& cache, int64_t layer, const Output& keys, const Output& values) {
            cache.read(layer, view_of(keys), view_of(values));
          },
          "layer"_a, "keys"_a.noconvert(), "values"_a.noconvert(), Unlocked());

  nb::class_<Decoder>(m, "Decoder")
      .def(nb::init<const nb::dict&>(), "description"_a)
      .def_prop_ro("vocabulary", [](const Decoder& self) { return self.core.vocabulary(); })
      .def_prop_ro("context", [](const Decoder& self) { return self.core.context(); })
      .def("make_cache", [](const Decoder& self) { return self.core.make_cache(); })
      .def(
          "forward",
          [](const Decoder& self, const Feeds& feeds, const Output& logits) {
            self.core.forward(feeds_of(feeds), view_of(logits));
          },
          "feeds"_a, "logits"_a.noconvert(), Unlocked())
      .def(
          "next_tokens",
          [](const Decoder& self, const Feeds& feeds, const std::vector<lm::Sampling>& samplings) {
            size_t rows = 0;
            for (const auto& [cache, read, outputs] : feeds)
              rows += std::min<size_t>(outputs, read.size());
            std::vector<int32_t> tokens(rows);
            self.core.next_tokens(feeds_of(feeds), samplings, tokens);
            return tokens;
          },
          "feeds"_a, "samplings"_a, Unlocked());
}

}  // namespace packmul::bindings
