// Reads what a model declares of its quantisation, in each tool's own words.
//
// A field that could change the weights' values is understood, or refused by its name. Each
// function throws a FormatError for that, which doesn't name the file.
#pragma once

#include <array>
#include <string_view>

#include "formats/scheme.hpp"

namespace tonnage::formats {

inline constexpr std::string_view gptq_entry = "quantize_config.json";
/// Files that declare it where config.json doesn't: ModelOpt's, AutoGPTQ's and AutoAWQ's.
inline constexpr std::array<std::string_view, 3> quantization_entries{
    "hf_quant_config.json", gptq_entry, "quant_config.json"};
/// The key of the metadata in which ComfyUI lists a file's quantised layers.
inline constexpr std::string_view comfy_layers_key = "_quantization_metadata";

/// `json` is a quantization_config, one of `quantization_entries`, or Mistral's "quantization".
/// `gptq_json` is the `gptq_entry` beside it, if any, which may say more than a config.json does.
Scheme parse_scheme(std::string_view json, std::string_view gptq_json = {});

/// `json` is the metadata under `comfy_layers_key`.
Scheme parse_comfy_layers(std::string_view json);

/// `json` is the content of a tensor NAME.comfy_quant.
Form parse_comfy_marker(std::string_view json);

}  // namespace tonnage::formats
