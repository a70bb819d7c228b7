// Compiles only if bindings/xla/abi.h agrees with JAX's header.
#if __has_include(<xla/ffi/api/c_api.h>)

#include <xla/ffi/api/c_api.h>

#include "../../bindings/xla/abi.h"

using namespace packmul::bindings::xla;  // NOLINT(*-using-namespace)

#define SAME_FIELD(Ours, ours, Theirs, theirs)                                \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(XLA_FFI_##Theirs::theirs))
#define SAME_VALUE(ours, theirs) static_assert(static_cast<int>(ours) == XLA_FFI_##theirs)

static_assert(kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR);
SAME_VALUE(ErrorCode::kInvalidArgument, Error_Code_INVALID_ARGUMENT);
SAME_VALUE(ErrorCode::kResourceExhausted, Error_Code_RESOURCE_EXHAUSTED);
SAME_VALUE(ErrorCode::kInternal, Error_Code_INTERNAL);
SAME_VALUE(Type::kS8, DataType_S8);
SAME_VALUE(Type::kS32, DataType_S32);
SAME_VALUE(Type::kS64, DataType_S64);
SAME_VALUE(Type::kF16, DataType_F16);
SAME_VALUE(Type::kF32, DataType_F32);
SAME_VALUE(Type::kBF16, DataType_BF16);
SAME_VALUE(AttributeKind::kScalar, AttrType_SCALAR);
SAME_VALUE(AttributeKind::kString, AttrType_STRING);
SAME_VALUE(ExtensionKind::kMetadata, Extension_Metadata);

// NOLINTBEGIN(bugprone-sizeof-expression)
SAME_FIELD(Version, minor, Api_Version, minor_version);
SAME_FIELD(Metadata, version, Metadata, api_version);
SAME_FIELD(Metadata, traits, Metadata, traits);
SAME_FIELD(MetadataExtension, metadata, Metadata_Extension, metadata);
SAME_FIELD(Buffer, type, Buffer, dtype);
SAME_FIELD(Buffer, data, Buffer, data);
SAME_FIELD(Buffer, shape, Buffer, dims);
SAME_FIELD(Text, size, ByteSpan, len);
SAME_FIELD(Scalar, value, Scalar, value);
SAME_FIELD(Buffers, buffers, Args, args);
SAME_FIELD(Buffers, buffers, Rets, rets);
SAME_FIELD(Attributes, names, Attrs, names);
SAME_FIELD(Attributes, values, Attrs, attrs);
SAME_FIELD(NewError, code, Error_Create_Args, errc);
SAME_FIELD(Question<void*>, answer, Stream_Get_Args, stream);
SAME_FIELD(Question<int32_t>, answer, DeviceOrdinal_Get_Args, device_ordinal);
SAME_FIELD(Api, version, Api, api_version);
SAME_FIELD(Api, new_error, Api, XLA_FFI_Error_Create);
SAME_FIELD(Api, get_stream, Api, XLA_FFI_Stream_Get);
SAME_FIELD(Api, get_device, Api, XLA_FFI_DeviceOrdinal_Get);
SAME_FIELD(Frame, context, CallFrame, ctx);
SAME_FIELD(Frame, operands, CallFrame, args);
SAME_FIELD(Frame, results, CallFrame, rets);
SAME_FIELD(Frame, attributes, CallFrame, attrs);
// NOLINTEND(bugprone-sizeof-expression)

#elif defined(PACKMUL_NEEDS_XLA)
#error "JAX's header was not found"
#endif
