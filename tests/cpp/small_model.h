// A small language model with random weights, and its logits by the plainest arithmetic.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>

#include "support.h"

namespace packmul::test {

using Doubles = std::vector<double>;

/// Nothing in it is a whole number of vectors. Its first layer is dense, with a window and RoPE,
/// and its second has experts and sinks. Weights are packed, plain and transposed, and some have
/// adapters.
class SmallModel {
 public:
  static constexpr int64_t kVocabulary = 37;
  static constexpr int64_t kHidden = 44;
  static constexpr int64_t kInner = 35;
  static constexpr int64_t kExperts = 3;

  SmallModel(Precision precision, int64_t heads, int64_t kv_heads, int64_t head_size,
             int64_t window) {
    model.precision = precision;
    model.context = 1000;
    model.heads = heads;
    model.kv_heads = kv_heads;
    model.head_size = head_size;
    model.attention_cap = 4;
    model.logit_cap = 5;
    model.active_experts = 2;
    model.embedding_scale = 7;
    model.embedding = quantize(floats({kVocabulary, kHidden}), "affine8");
    model.head = {model.embedding};
    model.final_norm = norm(kHidden);
    for (const bool sparse : {false, true}) {
      lm::Layer& layer = model.layers.emplace_back();
      const auto stacked = [&](int64_t rows, int64_t columns) {
        return floats(sparse ? Shape{kExperts, rows, columns} : Shape{rows, columns});
      };
      layer.attention_norm = norm(kHidden);
      layer.qkv = {{quantize(floats({heads * head_size, kHidden}), "affine4")},
                   {floats({kv_heads * head_size, kHidden}, DType::kBFloat16)},
                   {floats({kHidden, kv_heads * head_size}), floats({kv_heads * head_size}), true}};
      layer.query_norm = norm(head_size);
      layer.output = {quantize(floats({kHidden, heads * head_size}), "mxfp4"), floats({kHidden})};
      layer.mlp_norm = norm(kHidden);
      layer.up = {{quantize(stacked(kInner, kHidden), "nf4")}, {stacked(kInner, kHidden)}};
      layer.down = {quantize(stacked(kHidden, kInner), "int5")};
      layer.qkv[2].adapter =
          lm::Adapter{floats({5, kHidden}), floats({kv_heads * head_size, 5}), 2};
      layer.up[0].adapter = lm::Adapter{stacked(3, kHidden), stacked(kInner, 3), 1.5};
      layer.up[1].adapter = lm::Adapter{stacked(17, kHidden), stacked(kInner, 17), -1};
      if (sparse) {
        layer.router = lm::Linear{floats({kExperts, kHidden}, DType::kFloat16)};
        layer.sinks = floats({heads});
        layer.down.bias = floats({kExperts, kHidden});
      } else {
        layer.rope = lm::Rope{.dimensions = head_size - 2};
        layer.window = window;
      }
    }
  }

  std::vector<float> reference(std::span<const int32_t> tokens) const {
    std::vector<Doubles> rows;
    const std::vector<float> table = decoded(model.embedding);
    for (const int32_t id : tokens) {
      rows.emplace_back(table.begin() + id * kHidden, table.begin() + (id + 1) * kHidden);
      for (double& x : rows.back()) x *= model.embedding_scale;
    }
    for (const lm::Layer& layer : model.layers) {
      attend(layer, rows);
      for (Doubles& row : rows) feed_forward(layer, row);
    }
    std::vector<float> logits;
    for (Doubles& row : rows) {
      normalize(model.final_norm, row);
      for (const double x : apply({&model.head, 1}, row)) {
        logits.push_back(static_cast<float>(model.logit_cap * std::tanh(x / model.logit_cap)));
      }
    }
    return logits;
  }

  lm::Model model;

 private:
  ArrayView floats(const Shape& shape, DType dtype = DType::kFloat32, float mean = 0) {
    std::vector<float> values = to_floats(gaussian(shape, arrays_.size()).view());
    for (float& value : values) value = mean + value / 7;
    return arrays_.emplace_back(from_floats(values, shape, dtype)).view();
  }

  lm::Norm norm(int64_t count) { return {floats({count}, DType::kFloat32, 1)}; }

  static std::vector<float> decoded(const lm::Weight& weight) {
    const auto* packed = std::get_if<QuantizedTensor>(&weight);
    if (packed == nullptr) return to_floats(std::get<ArrayView>(weight));
    const Array values(DType::kFloat32, packed->shape());
    dequantize(*packed, values.mutable_view());
    return to_floats(values.view());
  }

  Doubles apply(std::span<const lm::Linear> linears, const Doubles& x, int64_t expert = -1) const {
    Doubles out;
    const int64_t inputs = std::ssize(x);
    for (const lm::Linear& linear : linears) {
      std::vector<float>& w = decoded_[&linear];
      if (w.empty()) w = decoded(linear.weight);
      const std::vector<float> bias = linear.bias ? to_floats(*linear.bias) : std::vector<float>();
      const int64_t outputs = std::ssize(w) / inputs / (expert < 0 ? 1 : kExperts);
      const int64_t first = std::max<int64_t>(expert, 0) * outputs;
      Doubles lowered;
      std::vector<float> up;
      if (const auto& adapter = linear.adapter) {
        const std::vector<float> down = to_floats(adapter->down);
        const double scale = adapter->scale;
        up = to_floats(adapter->up);
        for (int64_t i = 0, rank = adapter->up.shape.back(); i < rank; ++i) {
          const float* row = &down[(std::max<int64_t>(expert, 0) * rank + i) * inputs];
          lowered.push_back(scale * std::inner_product(x.begin(), x.end(), row, 0.0));
        }
      }
      for (int64_t o = first; o < first + outputs; ++o) {
        double sum = bias.empty() ? 0 : bias[o];
        for (size_t i = 0; i < lowered.size(); ++i) sum += lowered[i] * up[o * lowered.size() + i];
        for (int64_t i = 0; i < inputs; ++i) {
          sum += x[i] * w[linear.transposed ? i * outputs + o : o * inputs + i];
        }
        out.push_back(sum);
      }
    }
    return out;
  }

  void normalize(const lm::Norm& norm, std::span<double> x) const {
    const double mean = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / x.size();
    const std::vector<float> gains = to_floats(norm.weight);
    for (size_t i = 0; i < x.size(); ++i) x[i] *= gains[i] / std::sqrt(mean + model.norm_epsilon);
  }

  Doubles project(const lm::Layer& layer, Doubles row, int64_t position) const {
    normalize(layer.attention_norm, row);
    Doubles qkv = apply(layer.qkv, row);
    for (int64_t head = 0; head < model.heads + model.kv_heads; ++head) {
      const auto x = std::span(qkv).subspan(head * model.head_size, model.head_size);
      if (head < model.heads && layer.query_norm) normalize(*layer.query_norm, x);
      for (int64_t i = 0, pairs = layer.rope ? layer.rope->dimensions / 2 : 0; i < pairs; ++i) {
        const double angle = position * std::pow(10000, -static_cast<double>(i) / pairs);
        const double first = x[i];
        x[i] = first * std::cos(angle) - x[i + pairs] * std::sin(angle);
        x[i + pairs] = x[i + pairs] * std::cos(angle) + first * std::sin(angle);
      }
    }
    return qkv;
  }

  void attend(const lm::Layer& layer, std::vector<Doubles>& rows) const {
    const int64_t size = model.head_size;
    std::vector<Doubles> qkv;
    for (int64_t at = 0; at < std::ssize(rows); ++at) {
      qkv.push_back(project(layer, rows[at], at));
      Doubles mixed(model.heads * size);
      for (int64_t head = 0; head < model.heads; ++head) {
        const int64_t key = (model.heads + head * model.kv_heads / model.heads) * size;
        const double* query = &qkv[at][head * size];
        double total = layer.sinks ? std::exp(to_floats(*layer.sinks)[head]) : 0;
        for (int64_t seen = at; seen >= 0 && (layer.window == 0 || seen > at - layer.window);
             --seen) {
          const double score = std::inner_product(query, query + size, &qkv[seen][key], 0.0);
          const double cap = model.attention_cap;
          const double weight = std::exp(cap * std::tanh(score / std::sqrt(size) / cap));
          total += weight;
          for (int64_t i = 0; i < size; ++i) {
            mixed[head * size + i] += weight * qkv[seen][key + model.kv_heads * size + i];
          }
        }
        for (int64_t i = 0; i < size; ++i) mixed[head * size + i] /= total;
      }
      const Doubles update = apply({&layer.output, 1}, mixed);
      for (int64_t i = 0; i < kHidden; ++i) rows[at][i] += update[i];
    }
  }

  void feed_forward(const lm::Layer& layer, Doubles& row) const {
    Doubles x = row;
    normalize(layer.mlp_norm, x);
    const auto add = [&](int64_t expert, double weight) {
      Doubles inner = apply(layer.up, x, expert);
      for (int64_t i = 0; i < kInner; ++i)
        inner[i] *= inner[kInner + i] / (1 + std::exp(-inner[i]));
      inner.resize(kInner);
      const Doubles update = apply({&layer.down, 1}, inner, expert);
      for (int64_t i = 0; i < kHidden; ++i) row[i] += weight * update[i];
    };
    if (!layer.router) {
      add(-1, 1);
      return;
    }
    Doubles weights = apply({&*layer.router, 1}, x);
    for (double& weight : weights) weight = std::exp(weight);
    *std::min_element(weights.begin(), weights.end()) = 0;
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (int64_t expert = 0; expert < kExperts; ++expert) add(expert, weights[expert] / total);
  }

  std::deque<Array> arrays_;
  mutable std::map<const lm::Linear*, std::vector<float>> decoded_;
};

}  // namespace packmul::test
