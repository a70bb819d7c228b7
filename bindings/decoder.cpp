#include "decoder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "decoder/checks.h"
#include "decoder/scheduler.h"
#include "interruptible.h"
#include "model.h"
#include "packmul/decoder.h"

namespace packmul::bindings {
namespace {

using detail::lm::Limits;
using detail::lm::NewToken;
using detail::lm::Scheduler;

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
          "feeds"_a, "logits"_a.noconvert(), Unlocked());

  nb::class_<Scheduler>(m, "Scheduler")
      .def(
          "__init__",
          [](Scheduler* self, const Decoder& model, const Decoder* draft, int64_t running,
             int64_t kept, int64_t cache_bytes, int64_t prompt_rows, bool eager) {
            new (self) Scheduler(model.core, draft != nullptr ? &draft->core : nullptr,
                                 {running, kept, cache_bytes, prompt_rows, eager});
          },
          "model"_a, "draft"_a.none(), "running"_a = Limits{}.running, "kept"_a = Limits{}.kept,
          "cache_bytes"_a = Limits{}.cache_bytes, "prompt_rows"_a = Limits{}.prompt_rows,
          "eager"_a = false, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def_prop_ro("context", &Scheduler::context)
      .def_prop_ro("cache_bytes", &Scheduler::cache_bytes)
      .def(
          "add",
          [](Scheduler& self, const Tokens& prompt, const lm::Sampling& sampling,
             int64_t most_new_tokens, std::vector<int32_t> end_tokens, bool speculate,
             std::optional<int64_t> alternatives) {
            return self.add({std::vector(prompt.data(), prompt.data() + prompt.size()), sampling,
                             most_new_tokens, std::move(end_tokens), speculate, alternatives});
          },
          "prompt"_a, "sampling"_a, "most_new_tokens"_a, "end_tokens"_a, "speculate"_a,
          "alternatives"_a.none())
      .def("cancel", &Scheduler::cancel, "job"_a)
      .def("step", &Scheduler::step, Unlocked());

  nb::class_<NewToken>(m, "NewToken")
      .def_ro("job", &NewToken::job)
      .def_ro("token", &NewToken::token)
      .def_ro("reused", &NewToken::reused)
      .def_prop_ro("finish",
                   [](const NewToken& self) {
                     constexpr std::array kNames{"", "stop", "length", "failed"};
                     return kNames.at(static_cast<size_t>(self.finish));
                   })
      .def_prop_ro("scores", [](const NewToken& self) {
        std::vector<std::tuple<int32_t, float>> scores;
        scores.reserve(self.scores.size());
        for (const auto& each : self.scores) scores.emplace_back(each.token, each.log_probability);
        return scores;
      });
}

}  // namespace packmul::bindings
