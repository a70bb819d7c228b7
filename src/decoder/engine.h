// A checked model, and the working memory that its steps borrow.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "decoder/pace.h"
#include "decoder/step.h"
#include "packmul/decoder.h"

namespace packmul::detail::lm {

/// Lends each call the working memory of the call before. Calls at the same time make their own,
/// so there is no lock to wait on, or to be left holding after a fork.
class Engine {
 public:
  struct Workspace {
    Workspace(const cpu::Kernels& kernels, const Model& model) : step(kernels, model) {}

    Step step;
    Pace pace;
    std::vector<Step::Request> requests;
    std::vector<const Cache*> caches;
    std::vector<int32_t> tokens;
    Buffer<float> logits;
  };

  struct GiveBack {
    Engine* engine;
    void operator()(Workspace* workspace) const { delete engine->kept_.exchange(workspace); }
  };
  using Loan = std::unique_ptr<Workspace, GiveBack>;

  explicit Engine(Model checked)
      : model(std::move(checked)), shape(std::make_shared<CacheShape>(model)) {
    borrow();  // which plans every product
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { delete kept_.load(); }

  Loan borrow() {
    const cpu::Kernels& kernels = cpu::active_kernels();
    std::unique_ptr<Workspace> kept(kept_.exchange(nullptr));
    if (!kept || &kept->step.kernels() != &kernels) {
      kept = std::make_unique<Workspace>(kernels, model);
    }
    kept->requests.clear();
    return {kept.release(), {this}};
  }

  int64_t vocabulary() const { return outputs_of(model.head); }

  const Model model;
  const std::shared_ptr<const CacheShape> shape;

 private:
  std::atomic<Workspace*> kept_{nullptr};
};

}  // namespace packmul::detail::lm
