// What every layout is written with: the checks on the way out, and on the way in.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "base/check.h"
#include "format/parts.h"
#include "packmul/layout.h"

namespace packmul::detail {

/// A tensor on its way into a layout. Each `require` throws if the layout can't hold it.
struct Export {
  std::string op;
  const Parts& parts;
  const ExportOptions& options;

  const Spec& spec() const { return parts.spec; }
  const Format& format() const { return *parts.spec.format; }

  void require_format(bool held, std::string_view held_formats) const;
  void require_rank(size_t least, size_t most) const;
  void require_group_size(std::initializer_list<int64_t> sizes) const;
  /// `unit` is what the row length must be a multiple of, such as "the group size".
  void require_multiple(int64_t of, std::string_view unit) const;
  void require_row_groups() const;
  void require_whole_groups() const;
  void require_own_order() const;

  /// Scales or offsets as `[..., groups in a row]`.
  Array by_row(const Array& scales) const;
};

/// Tensors on their way out of a layout. They are untrusted: nothing is allocated or read until
/// its shape has been checked against a tensor that is really there.
struct Import {
  std::string op;
  const TensorViews& tensors;
  const ImportOptions& options;

  bool has(std::string_view name) const { return tensors.contains(name); }
  const ArrayView& get(std::string_view name) const;
  const ArrayView& get(std::string_view name, DType dtype) const;
  const ArrayView& get(std::string_view name, DType dtype, const Shape& shape) const;
  /// A tensor of one finite float32.
  float number(std::string_view name) const;
  /// A tensor of 256 float32s.
  Table table(std::string_view name) const;

  /// The format that the caller named, or else `usual`, if there is one.
  const Format& format(std::string_view usual = {}) const;
  void require_format(bool held, const Format& format, std::string_view held_formats) const;

  /// The spec of a tensor whose rows are the bit streams in `codes`, of `bits` to a code, and
  /// which has `groups` to a row. With no `groups`, the group size is not inferred.
  Spec row_spec(const Format& format, std::string_view codes, int bits,
                std::optional<int64_t> groups, DType scale_dtype) const;
  /// The spec of a tensor that describes itself, after checking the caller's options against it.
  Spec recorded_spec(Spec spec) const;

  /// Copies the tensor `name`, which must have the type and shape of `into`.
  void copy(std::string_view name, const Array& into) const;
};

/// A float32 tensor of the given shape, with one element.
Array scalar_tensor(float value, Shape shape = {});
Array table_tensor(const Table& table);

using Exporter = Tensors(const Export& out);
using Importer = Parts(const Import& in);

Exporter export_packmul, export_mlx, export_metal, export_torchao, export_torchao_legacy,
    export_bitsandbytes, export_gpt_oss, export_aqt, export_gguf, export_gptq, export_gptq_v2,
    export_awq, export_compressed_tensors, export_fp8, export_llm_int8;
Importer import_packmul, import_mlx, import_metal, import_torchao, import_torchao_legacy,
    import_bitsandbytes, import_gpt_oss, import_aqt, import_gguf, import_gptq, import_gptq_v2,
    import_awq, import_compressed_tensors, import_fp8, import_llm_int8;

}  // namespace packmul::detail
