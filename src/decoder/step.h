// Passing rows through the whole network.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "decoder/network.h"
#include "decoder/routing.h"

namespace packmul::detail::lm {

/// Rows in one pass through the network. It bounds the working memory, and leaves an expert enough
/// of them to be worth reading.
inline constexpr int64_t kPassRows = 3 * cpu::kTaskRows;

/// A network with working memory, which grows to fit and is then reused. It runs one step at a
/// time, as loops that alternate between a product and the work on each of its rows.
class Step {
 public:
  /// Reads a sequence's uncached tokens up to `end`. The last `outputs` of them want logits.
  struct Request {
    Sequence* sequence;
    int64_t end;
    int64_t outputs;
  };

  Step(const cpu::Kernels& kernels, const Model& model) : network_(kernels, model) {}

  const cpu::Kernels& kernels() const { return network_.kernels; }

  /// Writes rows of logits in the order of the requests.
  void run(std::span<const Request> requests, float* logits);

 private:
  struct Token {
    Sequence* sequence;
    int64_t position;
  };

  /// Rows of floats.
  class Rows {
   public:
    float* reserve(int64_t rows, int64_t width) { return buffer_.reserve(rows * (width_ = width)); }
    float* operator[](int64_t row) const { return buffer_.data() + row * width_; }

   private:
    Buffer<float> buffer_;
    int64_t width_ = 0;
  };

  int64_t pass(float* logits);
  void embed(int64_t row);
  void fill_cache(const Block& block);
  void keep_wanted_rows();
  void attend(const Block& block, std::span<const Stretch> stretches);
  void feed_forward(const Block& block);
  void route(const Block& block, const Projection& router);
  void add_attention(const Block& block, int64_t row);
  void add_mlp(const Block& block, int64_t row);

  /// Calls `update(row)` to bring each row of the hidden state up to date, and then gives the
  /// normalized rows to `next`.
  template <class Update>
  void prepare(const Normalizer& norm, const Projection& next, const Update& update);

  const Network network_;

  std::vector<Stretch> stretches_;
  std::vector<Stretch> wanted_;  // the rows that need logits
  std::vector<Token> places_;
  int64_t rows_ = 0;

  Rows hidden_;
  Rows normalized_;
  Rows angles_;
  Rows wide_;     // from qkv, a router or up
  Rows updates_;  // from output or down
  Projection::Operands operands_;
  Attention attention_;
  Routing routing_;
};

}  // namespace packmul::detail::lm
