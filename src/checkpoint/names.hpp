// The names of a checkpoint's files, as transformers and diffusers write them.
//
//                  default                             variant "fp16"
//     one file     model.safetensors                   model.fp16.safetensors
//     index        model.safetensors.index.json        model.safetensors.index.fp16.json
//     a shard      model-00001-of-00002.safetensors    model.fp16-00001-of-00002.safetensors
#pragma once

#include <compare>
#include <string>
#include <string_view>
#include <vector>

namespace tonnage::checkpoint {

inline constexpr std::string_view safetensors_suffix = ".safetensors";
// The checkpoints that transformers, diffusers and PEFT look for in a folder.
inline constexpr std::string_view transformers_base = "model.safetensors";
inline constexpr std::string_view diffusers_base = "diffusion_pytorch_model.safetensors";
inline constexpr std::string_view adapter_base = "adapter_model.safetensors";
// Those of diffusers' own adapters, of Mistral's tools, and of open_clip.
inline constexpr std::string_view lora_base = "pytorch_lora_weights.safetensors";
inline constexpr std::string_view mistral_base = "consolidated.safetensors";
inline constexpr std::string_view open_clip_base = "open_clip_model.safetensors";

/// Identifies a checkpoint within its folder.
struct Name {
  /// The name of the default variant's single file.
  std::string base;
  std::string variant{};

  /// The checkpoint that a single file or an index stands for.
  static Name of(std::string_view entry);
  /// The same checkpoint's variant; an empty one changes nothing. Throws ValueError if `wanted`
  /// can't be part of a name, or if this is another variant already.
  Name with_variant(const std::string& wanted) const;

  std::string file() const;
  std::string index() const;
  /// `file()`, `index()`, and then the other names that a variant's index is found under.
  std::vector<std::string> forms() const;
  /// With `spare` above 0, these are names to write under while the usual ones are in use.
  std::vector<std::string> shards(std::size_t count, std::size_t spare = 0) const;
  /// Whether `shards` could give `entry`.
  bool names_shard(std::string_view entry) const;
  /// Whether readers of a folder that has both open the index, and not the single file.
  bool index_wins() const { return base == diffusers_base; }
  bool is_adapter() const { return base == adapter_base || base == lora_base; }

  friend auto operator<=>(const Name&, const Name&) = default;
};

// These go by the name alone, for any checkpoint.
bool is_index(std::string_view entry);
bool is_shard(std::string_view entry);

}  // namespace tonnage::checkpoint
