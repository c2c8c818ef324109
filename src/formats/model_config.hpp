// Reads and edits the text of a transformers config. An edit keeps all other bytes: a config is
// Python's JSON, which may hold `Infinity`, and people read it.
#pragma once

#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tonnage/dtype.hpp>
#include <vector>

#include "io/source.hpp"

namespace tonnage::formats {

inline constexpr std::string_view config_entry = "config.json";
/// The config of Mistral's and Meta's own tools.
inline constexpr std::string_view params_entry = "params.json";
/// The index of a diffusers pipeline.
inline constexpr std::string_view pipeline_entry = "model_index.json";
/// The member that declares how a model is quantised. A file's metadata may have it too.
inline constexpr std::string_view quantization_key = "quantization_config";
/// The member that names the weights' file, where that has no usual name.
inline constexpr std::string_view weights_key = "transformers_weights";

/// Whether the text is one JSON object, as Python reads it.
bool is_config(std::string_view text);
/// Whether the config itself, and not only one of its parts, has that member.
bool config_has(std::string_view text, std::string_view key);
/// The `model_type` of the model, and then those of its parts.
std::vector<std::string_view> model_types_in_config(std::string_view text);
/// The float dtype that it states for the model.
std::optional<DType> dtype_in_config(std::string_view text);
/// The JSON of the model's quantization_config or compression_config, or else of one of its parts'.
/// Empty for none.
std::string_view quantization_in_config(std::string_view text);

/// The components that a pipeline's index names. Each name is that of a subfolder, and has
/// no dot. Throws FormatError.
std::set<std::string> read_components(const io::Source& index);

/// States `dtype` for the model and for each of its parts.
std::string config_with_dtype(std::string text, DType dtype);
/// Puts `json` in the place of every declared quantisation. An empty one only removes them.
std::string config_with_quantization(std::string text, std::string_view json);
/// Removes the members with those keys, at any depth.
std::string config_without(std::string text, std::initializer_list<std::string_view> keys);

}  // namespace tonnage::formats
