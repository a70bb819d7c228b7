// As much of XLA's foreign function interface as the handlers use. It is a stable C interface, and
// declaring it here lets packmul build without JAX. A test checks this against JAX's own header.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace packmul::bindings::xla {

inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 3;

// NOLINTBEGIN(performance-enum-size): these are C's
enum class ErrorCode : int { kInvalidArgument = 3, kResourceExhausted = 8, kInternal = 13 };
enum class Type : int { kS8 = 2, kS32 = 4, kS64 = 5, kF16 = 10, kF32 = 11, kBF16 = 16 };
enum class AttributeKind : int { kScalar = 3, kString = 4 };
enum class ExtensionKind : int { kMetadata = 1 };
// NOLINTEND(performance-enum-size)

struct Error;
struct Context;

struct Extension {
  size_t bytes;
  ExtensionKind kind;
  Extension* next;
};

/// How most of the structures start.
struct Header {
  size_t bytes;
  Extension* extension = nullptr;
};

struct Version {
  Header header;
  int major;
  int minor;
};

struct Metadata {
  size_t bytes;
  Version version;
  uint32_t traits;
};

/// With this in its frame, a handler is only being asked about itself.
struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  Header header;
  Type type;
  void* data;
  int64_t rank;
  const int64_t* shape;
};

struct Text {
  const char* data;
  size_t size;
};

struct Scalar {
  Type type;
  const void* value;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  const Buffer* const* buffers;
};

struct Attributes {
  Header header;
  int64_t count;
  const AttributeKind* kinds;
  const Text* const* names;
  const void* const* values;
};

struct NewError {
  Header header;
  const char* message;
  ErrorCode code;
};

template <class Answer>
struct Question {
  Header header;
  Context* context;
  Answer answer;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*new_error)(NewError* error);
  std::array<void (*)(), 3> unused;
  Error* (*get_stream)(Question<void*>* question);
  std::array<void (*)(), 12> also_unused;
  Error* (*get_device)(Question<int32_t>* question);
};

struct Frame {
  Header header;
  const Api* api;
  Context* context;
  int stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

using Handler = Error*(Frame* frame);

}  // namespace packmul::bindings::xla
