// llama.cpp's format. Tensors keep the names and the order of axes that the file's writer gave
// them, except that a shape is listed with its slowest axis first.
#pragma once

#include <vector>

#include "formats/listing.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

inline constexpr std::string_view gguf_magic = "GGUF";

/// Metadata that isn't a string is given as JSON. Throws FormatError.
Listing read_gguf(const io::Source& file);

/// ComfyUI's converter reshapes a tensor into whole blocks, and keeps its shape under this and its
/// name.
inline constexpr std::string_view original_shape_prefix = "comfy.gguf.orig_shape.";

/// The shape that a tensor has in its model. Throws FormatError.
Shape original_shape(const Listing& listing, const TensorInfo& tensor);

/// Whether llama.cpp multiplies a weight of that shape by `scale`, the tensor "scale" beside it.
/// That has one number, or one for each expert. Some architectures have a parameter of that name
/// instead.
bool multiplies_weight(const Listing& listing, const TensorInfo& scale, const Shape& weight);

/// What the metadata of one file says of the model that it is a part of.
struct Split {
  /// 0 and 1 for any file that isn't a split. Throws FormatError.
  explicit Split(const Listing& listing);

  /// The names of all the model's files, given this one's. Throws FormatError.
  std::vector<std::string> names(const std::string& own) const;

  std::size_t number = 0;
  std::size_t count = 1;
  /// In all the files.
  std::optional<std::size_t> tensors;
};

/// Whether a name is that of a split other than the first.
bool is_later_split(std::string_view name);

}  // namespace tonnage::formats
