// What a GPU back end provides. Every choice is made before it is called: it only carries out.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <set>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "base/memory.h"
#include "gpu/backend.h"

namespace packmul::detail::gpu {

struct Launch {
  Variant variant;
  int64_t blocks;
  std::vector<int64_t> arguments;
  std::vector<const void*> buffers;  ///< Null for one that the kernel will not touch.
};

/// `out[rows, outputs] = x[rows, depth] @ weights`, summed in float32.
struct DenseProduct {
  Variant variant;
  const void* x;
  const void* weights;  ///< [depth, outputs] if `across`, and otherwise [outputs, depth].
  bool across;
  void* out;
  DType out_dtype;
  int64_t out_stride;
  int64_t rows;
  int64_t depth;
  int64_t outputs;
};

struct Clear {
  void* address;
  int64_t bytes;
};

using Step = std::variant<Launch, DenseProduct, Clear>;

/// What sends a kernel down other branches: the operation, and such things as its arrays' types.
struct CodePath {
  std::string_view op;
  std::array<int, 5> particulars{};
};

/// The kernels that have agreed with the CPU on one device, and down which paths.
class Trusted {
 public:
  bool contains(const Variant& variant, const CodePath& path) const {
    const std::scoped_lock lock(mutex_);
    return known_.contains({variant, path.op, path.particulars});
  }

  void add(const Variant& variant, const CodePath& path) {
    const std::scoped_lock lock(mutex_);
    known_.emplace(variant, path.op, path.particulars);
  }

 private:
  mutable std::mutex mutex_;
  std::set<std::tuple<Variant, std::string_view, decltype(CodePath::particulars)>> known_;
};

/// Work in order on one device, for the length of one operation.
///
/// Metal's addresses are only names of buffers, whose low four bits give the alignment. So the
/// steps that Metal has take offsets as arguments, and nothing adds to their addresses.
class Queue {
 public:
  Queue() = default;
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  virtual ~Queue() = default;

  virtual const Backend& backend() const = 0;
  virtual Processor processor() const { return {}; }
  virtual Trusted& trusted() = 0;
  virtual bool has_dense_product() = 0;
  /// Another, if this one only takes note of its steps.
  virtual Queue& for_trials() { return *this; }

  /// Scratch memory on a multiple of 16 bytes, which lasts for all that this queue is given.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void run(const Step& step) = 0;

  /// These two wait for the device.
  virtual void read(void* host, const void* address, int64_t bytes) = 0;
  virtual void write(void* address, const void* host, int64_t bytes) = 0;
  /// Throws if the device can't be waited for now. `why` completes "it has to ...".
  virtual void check_can_wait(std::string_view op, std::string_view why) = 0;

  /// A word that kernels report bad input in, and that a later operation raises. If there is none,
  /// ids and group sizes are read back and checked first.
  virtual void* fault_word() = 0;
};

/// The steps of one operation, in order.
class Job {
 public:
  explicit Job(Queue& queue) : queue_(queue) {}

  Queue& queue() const { return queue_; }
  int threads(Kind kind) const { return queue_.backend()[kind].threads; }
  const std::vector<Step>& steps() const { return steps_; }

  void add(Step step) { steps_.push_back(std::move(step)); }

  template <class Arguments>
  void launch(const Variant& variant, int64_t blocks, const Arguments& arguments,
              std::vector<const void*> buffers) {
    static_assert(std::has_unique_object_representations_v<Arguments> && alignof(Arguments) == 8);
    std::vector<int64_t> numbers(sizeof arguments / sizeof(int64_t));
    copy_bytes(numbers.data(), &arguments, sizeof arguments);
    add_launch({variant, blocks, std::move(numbers), std::move(buffers)});
  }

  /// Those of its kernels that the device has yet to show right.
  std::vector<Variant> untrusted(const CodePath& path) const;
  void run() const;

 private:
  void add_launch(Launch launch);

  Queue& queue_;
  std::vector<Step> steps_;
};

Array download(Queue& queue, const ArrayView& array);
/// Into scratch memory.
ArrayView upload(Queue& queue, const ArrayView& array);

}  // namespace packmul::detail::gpu
