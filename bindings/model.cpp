#include "model.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <optional>
#include <type_traits>

#include "names.h"
#include "spec.h"

namespace packmul::bindings {
namespace {

class Reader {
 public:
  explicit Reader(std::vector<Input>& held) : held_(held) {}

  template <class T>
    requires std::is_arithmetic_v<T>
  void read(nb::handle from, T& to) {
    to = nb::cast<T>(from);
  }

  template <class T>
  void read(nb::handle from, std::optional<T>& to) {
    if (!from.is_none()) read(from, to.emplace());
  }

  template <class T>
  void read(nb::handle from, std::vector<T>& to) {
    for (const nb::handle each : from) read(each, to.emplace_back());
  }

  void read(nb::handle from, ArrayView& to) {
    to = view_of(held_.emplace_back(nb::cast<Input>(from)));
  }

  void read(nb::handle from, lm::Weight& to) {
    if (nb::isinstance<nb::tuple>(from)) {
      const auto [spec, bytes] = nb::cast<std::pair<TensorSpec, Input>>(from);
      to = borrow(spec, held_.emplace_back(bytes));
    } else {
      read(from, to.emplace<ArrayView>());
    }
  }

  static void read(nb::handle from, Precision& to) {
    to = precision_named("decoder", nb::cast<std::string_view>(from));
  }
  static void read(nb::handle from, lm::NormKind& to) {
    choose<3>(from, to, "norm", {"rms", "rms_plus_one", "layer"});
  }
  static void read(nb::handle from, lm::Activation& to) {
    choose<4>(from, to, "activation", {"silu", "gelu", "gelu_tanh", "relu"});
  }
  static void read(nb::handle from, lm::Gating& to) {
    choose<3>(from, to, "gating", {"none", "halves", "alternating"});
  }
  static void read(nb::handle from, lm::RopeScaling& to) {
    choose<5>(from, to, "rope_type", {"default", "linear", "llama3", "yarn", "longrope"});
  }

#define PACKMUL_FIELD(name) std::pair(#name, &to.name)

  void read(nb::handle from, lm::Adapter& to) {
    fields(from, PACKMUL_FIELD(down), PACKMUL_FIELD(up), PACKMUL_FIELD(scale));
  }

  void read(nb::handle from, lm::Linear& to) {
    fields(from, PACKMUL_FIELD(weight), PACKMUL_FIELD(bias), PACKMUL_FIELD(transposed),
           PACKMUL_FIELD(adapter));
  }

  void read(nb::handle from, lm::Norm& to) {
    fields(from, PACKMUL_FIELD(weight), PACKMUL_FIELD(bias));
  }

  void read(nb::handle from, lm::Rope& to) {
    fields(from, PACKMUL_FIELD(dimensions), PACKMUL_FIELD(theta), PACKMUL_FIELD(scaling),
           PACKMUL_FIELD(factor), PACKMUL_FIELD(original_context), PACKMUL_FIELD(attention_factor),
           PACKMUL_FIELD(low_freq_factor), PACKMUL_FIELD(high_freq_factor),
           PACKMUL_FIELD(beta_fast), PACKMUL_FIELD(beta_slow), PACKMUL_FIELD(mscale),
           PACKMUL_FIELD(mscale_all_dim), PACKMUL_FIELD(truncate), PACKMUL_FIELD(short_factor),
           PACKMUL_FIELD(long_factor));
  }

  void read(nb::handle from, lm::Layer& to) {
    fields(from, PACKMUL_FIELD(attention_norm), PACKMUL_FIELD(qkv), PACKMUL_FIELD(query_norm),
           PACKMUL_FIELD(key_norm), PACKMUL_FIELD(rope), PACKMUL_FIELD(attention_scale),
           PACKMUL_FIELD(window), PACKMUL_FIELD(sinks), PACKMUL_FIELD(output),
           PACKMUL_FIELD(attention_output_norm), PACKMUL_FIELD(mlp_norm), PACKMUL_FIELD(router),
           PACKMUL_FIELD(up), PACKMUL_FIELD(down), PACKMUL_FIELD(mlp_output_norm));
  }

  void read(nb::handle from, lm::Model& to) {
    fields(from, PACKMUL_FIELD(embedding), PACKMUL_FIELD(embedding_scale), PACKMUL_FIELD(positions),
           PACKMUL_FIELD(layers), PACKMUL_FIELD(final_norm), PACKMUL_FIELD(head),
           PACKMUL_FIELD(context), PACKMUL_FIELD(heads), PACKMUL_FIELD(kv_heads),
           PACKMUL_FIELD(head_size), PACKMUL_FIELD(attention_cap), PACKMUL_FIELD(logit_cap),
           PACKMUL_FIELD(norm), PACKMUL_FIELD(norm_epsilon), PACKMUL_FIELD(activation),
           PACKMUL_FIELD(gating), PACKMUL_FIELD(silu_sharpness), PACKMUL_FIELD(gate_limit),
           PACKMUL_FIELD(up_offset), PACKMUL_FIELD(active_experts),
           PACKMUL_FIELD(normalize_routing), PACKMUL_FIELD(precision),
           PACKMUL_FIELD(embedding_adapter));
  }

#undef PACKMUL_FIELD

 private:
  template <class... Fields>
  void fields(nb::handle from, const Fields&... known) {
    for (const auto item : nb::cast<nb::dict>(from)) {
      const auto name = nb::cast<std::string_view>(item.first);
      try {
        if (!(... || (name == known.first && (read(item.second, *known.second), true)))) {
          detail::fail("decoder", "there is no setting ", name);
        }
      } catch (const nb::cast_error&) {
        detail::fail<TypeError>("decoder", name, " can't be ", nb::repr(item.second).c_str());
      }
    }
  }

  template <size_t N, class Enum>
  static void choose(nb::handle from, Enum& to, std::string_view what,
                     const std::array<std::string_view, N>& names) {
    to = named<Enum>("decoder", what, nb::cast<std::string_view>(from), names);
  }

  std::vector<Input>& held_;
};

}  // namespace

lm::Model read_model(const nb::dict& description, std::vector<Input>& held) {
  lm::Model model;
  Reader(held).read(description, model);
  return model;
}

}  // namespace packmul::bindings
