#include "checkpoint/quantisation.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/text.hpp>

#include "checkpoint/conversion.hpp"
#include "checkpoint/module_patterns.hpp"
#include "checkpoint/patterns.hpp"
#include "formats/common.hpp"
#include "formats/fp8_config.hpp"

namespace tonnage::checkpoint {
namespace {

bool fits_pattern(const std::string& name, const char* pattern) {
  return fnmatch(pattern, name.c_str(), FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

bool is_named_as_linear(const std::string& name) {
  return fits_pattern(name, "?(*.)+([0-9]).*.weight") &&
         !fits_pattern(name, "*@(emb|head.|router|norm|lora_|relative_attention_bias|codebook)*") &&
         // Routers, convolutions, and then GPT-2's layers, which are stored transposed.
         !fits_pattern(name, "*.@(gate|gate.wg|*expert_gate|ffn_gate_inp|classifier).weight") &&
         !fits_pattern(name, "*tdnn.+([0-9]).kernel.weight") &&
         !fits_pattern(name, "*.@(c_attn|q_attn|c_proj|c_fc).weight");
}

/// "layers.0.mlp.experts" for a weight of one of its numbered experts, and otherwise empty.
std::string experts_of(const std::string& name) {
  constexpr std::string_view word = ".experts";
  return fits_pattern(name, "*.experts.+([0-9]).*")
             ? name.substr(0, name.rfind(".experts.") + word.size())
             : "";
}

/// Readers run some layers as one, and then need all of them quantised or none. They get one name.
std::string fused_name(const std::string& name) {
  const std::string parent = module_of(module_of(name));
  const std::string experts = name.ends_with(".weight") ? experts_of(name) : "";
  return !experts.empty()                                 ? experts
         : fits_pattern(name, "*.[qkv]_proj.weight")      ? parent + ".qkv_proj"
         : fits_pattern(name, "*.@(gate|up)_proj.weight") ? parent + ".gate_up_proj"
                                                          : name;
}

bool is_ruled_out(std::span<const TensorInfo> tensors, const Architecture& architecture) {
  return std::ranges::any_of(tensors, [&](const TensorInfo& tensor) {
    return architecture.has(Effect::ruled_out, tensor.name);
  });
}

/// Whether each tensor is quantised. `block` is 0 for channels.
std::vector<bool> choose_weights(std::span<const TensorInfo> tensors,
                                 const Architecture& architecture, std::size_t block,
                                 const std::vector<std::string>& keep) {
  const std::vector<bool> is_kept = match(tensors, keep).tensors;
  std::set<std::string> left_alone;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const TensorInfo& tensor = tensors[at];
    // transformers takes the blocks' size from the shapes, and so needs whole blocks.
    const bool fits =
        detail::is_real_float(tensor.dtype) && tensor.shape.size() == 2 && tensor.nbytes != 0 &&
        (block == 0 || (tensor.shape[0] % block == 0 && tensor.shape[1] % block == 0));
    if (is_kept[at] || !fits || !is_named_as_linear(tensor.name) ||
        architecture.has(Effect::left, tensor.name)) {
      left_alone.insert(tensor.shape.size() >= 2 ? fused_name(tensor.name) : tensor.name);
    }
    // PyTorch's MultiheadAttention reads the weight of its `out_proj` itself.
    if (tensor.name.ends_with(".in_proj_weight")) {
      left_alone.insert(module_of(tensor.name) + ".out_proj.weight");
    }
  }
  std::vector<bool> is_chosen;
  for (const TensorInfo& tensor : tensors) {
    is_chosen.push_back(!left_alone.contains(tensor.name) &&
                        !left_alone.contains(fused_name(tensor.name)));
  }
  return is_chosen;
}

std::vector<std::string> names_of_modules(const std::vector<const TensorInfo*>& left) {
  std::set<std::string> modules{"lm_head"};
  for (const TensorInfo* const tensor : left) {
    modules.insert(module_of(tensor->name));
    modules.insert(experts_of(tensor->name));
  }
  modules.erase("");
  return {modules.begin(), modules.end()};
}

/// The same modules, for transformers to load by blocks. It tries each entry on each module, as a
/// pattern and as the end of a name, so "proj" would match "layers.0.q_proj" too. An ending of
/// ".{0}" prevents that: it matches nothing more, and starts with the dot that transformers'
/// renamings look for.
std::vector<std::string> entries_for_blocks(const std::vector<std::string>& left,
                                            const std::vector<std::string>& chosen) {
  std::set<std::string_view> unambiguous(left.begin(), left.end());
  for (std::string_view ending : chosen) {
    for (; !ending.empty(); ending.remove_prefix(1)) {
      unambiguous.erase(ending);
    }
  }
  std::vector<std::string> entries;
  for (const std::string& module : left) {
    if (experts_of(module).empty()) {  // The module of all the experts stands for each.
      entries.push_back(unambiguous.contains(module) ? module : module + ".{0}");
    }
  }
  return entries;
}

}  // namespace

Quantisation::Quantisation(std::span<const TensorInfo> tensors,
                           std::span<const std::string_view> model_types,
                           const SaveOptions& options)
    : block(options.quantize == "fp8-block" ? formats::fp8_block_size : 0) {
  if (block == 0 && options.quantize != "fp8-channel") {
    throw ValueError(fmt::format(R"(quantize is "fp8-block" or "fp8-channel", not {})",
                                 detail::quote(options.quantize)));
  }
  if (options.dtype && element_size(*options.dtype) == 1) {
    throw ValueError("with quantize, dtype is for the other tensors, and can't be fp8");
  }
  if (const TensorInfo* const part = find_quantised(tensors)) {
    throw ValueError(fmt::format(
        "tensor {} is quantised already; give dequantize too (--dequantize in the command)",
        detail::quote(part->name)));
  }
  const Architecture architecture(model_types, block != 0);
  if (is_ruled_out(tensors, architecture)) {
    const bool other_loads = !is_ruled_out(tensors, Architecture(model_types, block == 0));
    refuse_unless_forced(fmt::format("transformers can't load the architecture {} in {}{}",
                                     detail::quote(model_types.front()), options.quantize,
                                     !other_loads ? ""
                                     : block == 0 ? ", but can in fp8-block"
                                                  : ", but can in fp8-channel"),
                         options);
  }
  is_chosen = choose_weights(tensors, architecture, block, options.keep);
  std::vector<std::string> chosen;
  // The matrices that are not quantised. Readers take every linear layer that the config doesn't
  // name for a quantised one.
  std::vector<const TensorInfo*> left;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const std::string& name = tensors[at].name;
    if (is_chosen[at]) {
      chosen.push_back(module_of(name));
    } else if (tensors[at].shape.size() >= 2 &&
               (name.ends_with(".weight") || module_of(name).ends_with(".experts"))) {
      left.push_back(&tensors[at]);
    }
  }
  if (chosen.empty()) {
    throw ValueError(fmt::format(
        "the source has nothing to quantise: apart from any that are stored transposed, as GPT-2's "
        "are, no tensor is the weight of a linear layer, such as \"layers.0.mlp.up_proj.weight\"{}",
        block == 0 ? "" : ", with sides that are multiples of 128; fp8-channel takes any shape"));
  }
  std::vector<std::string> patterns = architecture.unlisted_modules();
  // A tied head is in no file, and a new one neither.
  if (block == 0 || std::ranges::count(tensors, "lm_head.weight", &TensorInfo::name) == 0) {
    patterns.emplace_back(ModulePatterns::outside_layers);
  }
  const std::vector<std::string> names = names_of_modules(left);
  if (block != 0) {  // transformers renames these entries itself.
    std::vector<std::string> entries = entries_for_blocks(names, chosen);
    std::ranges::move(patterns, std::back_inserter(entries));
    config = formats::fp8_block_config(names, entries);
  } else {
    std::ranges::move(patterns_of_renamed(chosen, left, architecture, options),
                      std::back_inserter(patterns));
    config = formats::fp8_channel_config(names, patterns);
  }
}

std::vector<std::string> Quantisation::patterns_of_renamed(const std::vector<std::string>& chosen,
                                                           std::span<const TensorInfo* const> left,
                                                           const Architecture& architecture,
                                                           const SaveOptions& options) {
  ModulePatterns patterns(chosen);
  for (const TensorInfo* const tensor : left) {
    const std::string module = module_of(tensor->name);
    patterns.add(module);
    const bool is_hidden = architecture.has(Effect::hidden, tensor->name);
    if (tensor->shape.size() == 2 && is_named_as_linear(tensor->name) &&
        (is_hidden ||
         (architecture.has(Effect::renamed, tensor->name) && !patterns.add_layer_of(module)))) {
      refuse_unless_forced(
          fmt::format("transformers renames the module {}, and would take it for a quantised one; "
                      "{}, or quantise to fp8-block",
                      detail::quote(module), is_hidden ? "leave out keep" : "keep its whole layer"),
          options);
    }
  }
  return patterns.patterns();
}

void Quantisation::refuse_unless_forced(const std::string& cause, const SaveOptions& options) {
  if (!options.force) {
    throw ValueError(cause + "; for another reader, give force (--force in the command)");
  }
  warning = cause;
}

// transformers casts a channel's scale to the model's dtype, so the codes are made for that scale.
TensorInfo Quantisation::scales_of(const TensorInfo& weight, DType dtype) const {
  return block != 0
             ? formats::describe_tensor(weight.name + "_scale_inv", Encoding::of(DType::float32),
                                        {weight.shape[0] / block, weight.shape[1] / block})
             : formats::describe_tensor(
                   weight.name + "_scale",
                   Encoding::of(element_size(dtype) == 2 ? dtype : DType::float32),
                   {weight.shape[0], 1});
}

detail::Quantised Quantisation::weight_at(const Shape& shape, const detail::Side& codes,
                                          const detail::Side& scales) const {
  using detail::ScaleType;
  const auto side = static_cast<std::uint32_t>(block);
  const std::size_t scale_bytes = element_size(scales.dtype);
  return {.rows = shape[0],
          .columns = shape[1],
          .codec = detail::Codec::e4m3,
          .scale_type = scales.dtype == DType::float16    ? ScaleType::float16
                        : scales.dtype == DType::bfloat16 ? ScaleType::bfloat16
                                                          : ScaleType::float32,
          .codes = {.start = codes.start,
                    .row_stride = shape[1],
                    .column_stride = 1,
                    .file = codes.file,
                    .cell_bytes = 1,
                    .cell_rows = 1,
                    .cell_columns = 1},
          .scales = {.start = scales.start,
                     .row_stride = (block != 0 ? shape[1] / block : 1) * scale_bytes,
                     .column_stride = scale_bytes,
                     .file = scales.file,
                     .cell_bytes = static_cast<std::uint32_t>(scale_bytes),
                     .cell_rows = block != 0 ? side : 1,
                     .cell_columns = block != 0 ? side : detail::Plane::all}};
}

}  // namespace tonnage::checkpoint
