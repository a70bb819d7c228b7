// What XLA calls, on its own threads and without the interpreter.
#include "handlers.h"

#include <nanobind/stl/string_view.h>

#include <cfenv>
#include <cstdio>
#include <utility>

#include "base/threads.h"
#include "cuda/queue.h"
#include "operations.h"
#include "packmul/error.h"

namespace packmul::bindings {
namespace xla {
namespace {

// XLA's threads flush subnormals. Ours don't, and no result may depend on which thread made it.
class UsualArithmetic {
 public:
  UsualArithmetic() {
    std::fegetenv(&theirs_);
    std::fesetenv(FE_DFL_ENV);
  }
  UsualArithmetic(const UsualArithmetic&) = delete;
  UsualArithmetic& operator=(const UsualArithmetic&) = delete;
  ~UsualArithmetic() { std::fesetenv(&theirs_); }

 private:
  std::fenv_t theirs_{};
};

// Minor versions only add, so whichever XLA has is one that the handlers speak.
void describe(const Frame& frame, Metadata& metadata) {
  const bool known = frame.api != nullptr && frame.api->version.major == kMajorVersion;
  metadata.version = {
      {sizeof(Version)}, kMajorVersion, known ? frame.api->version.minor : kMinorVersion};
  metadata.traits = 0;
}

Error* error(const Frame& frame, ErrorCode code, const char* message) {
  NewError made{{sizeof(NewError)}, message, code};
  return frame.api->new_error(&made);
}

Error* run_on_cuda(const Operation& operation, const Frame& frame, Call& call) {
  Question<void*> handle{{sizeof handle}, frame.context, nullptr};
  Question<int32_t> device{{sizeof device}, frame.context, 0};
  if (Error* failure = frame.api->get_stream(&handle)) return failure;
  if (Error* failure = frame.api->get_device(&device)) return failure;
  const cuda::Stream stream{device.answer, handle.answer};
  call.for_each_index(operation.rows, [&] {
    detail::cuda::StreamQueue queue(stream);
    operation.run(call, &queue);
  });
  return nullptr;
}

Error* handle(const Operation& operation, bool on_cuda, const Frame& frame) noexcept {
  Extension* extension = frame.header.extension;
  if (extension != nullptr && extension->kind == ExtensionKind::kMetadata) {
    describe(frame, *reinterpret_cast<MetadataExtension*>(extension)->metadata);
    return nullptr;
  }
  bool is_sharded = false;
  try {
    const UsualArithmetic arithmetic;
    const detail::TakingTurns turns;  // XLA runs its devices, and independent calls, side by side
    Call call(frame);
    is_sharded = call.flag("sharded");
    if (on_cuda) return run_on_cuda(operation, frame, call);
    call.for_each_index(operation.rows, [&] { operation.run(call, nullptr); });
    return nullptr;
  } catch (const packmul::Error& mistake) {
    // The other devices may wait for this one in a collective, and then XLA never reports it.
    if (is_sharded) std::fprintf(stderr, "packmul: %s\n", mistake.what());
    return error(frame, ErrorCode::kInvalidArgument, mistake.what());
  } catch (const std::bad_alloc&) {
    return error(frame, ErrorCode::kResourceExhausted, "packmul: out of memory");
  } catch (const std::exception& failure) {
    return error(frame, ErrorCode::kInternal, failure.what());
  }
}

template <int Index, bool OnCuda>
Error* handler(Frame* frame) {
  return handle(operations()[Index], OnCuda, *frame);
}

template <bool OnCuda, int... Index>
nanobind::dict handlers(std::integer_sequence<int, Index...>) {
  nanobind::dict all;
  // NOLINTBEGIN(bugprone-casting-through-void): a capsule holds a plain pointer
  ((all[nanobind::cast(operations()[Index].name)] =
        nanobind::capsule(reinterpret_cast<void*>(&handler<Index, OnCuda>))),
   ...);
  // NOLINTEND(bugprone-casting-through-void)
  return all;
}

}  // namespace
}  // namespace xla

void bind_xla(nanobind::module_& m) {
  m.def(
      "xla_handlers",
      [](bool cuda) {
        constexpr auto kIndices = std::make_integer_sequence<int, xla::kOperationCount>();
        return cuda ? xla::handlers<true>(kIndices) : xla::handlers<false>(kIndices);
      },
      nanobind::arg("cuda"));
}

}  // namespace packmul::bindings
