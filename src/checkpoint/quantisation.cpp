#include "checkpoint/quantisation.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/text.hpp>

#include "checkpoint/conversion.hpp"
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
         // Routers, and then GPT-2's layers, which are stored transposed.
         !fits_pattern(name, "*.@(gate|gate.wg|*expert_gate|ffn_gate_inp|classifier).weight") &&
         !fits_pattern(name, "*.@(c_attn|q_attn|c_proj|c_fc).weight");
}

/// vLLM runs some layers as one, and then needs all of them quantised or none. They get one name.
std::string fused_name(const std::string& name) {
  const std::string parent = module_of(module_of(name));
  return fits_pattern(name, "*.[qkv]_proj.weight")        ? parent + ".qkv_proj"
         : fits_pattern(name, "*.@(gate|up)_proj.weight") ? parent + ".gate_up_proj"
                                                          : name;
}

/// "model.layers.0.mlp" has the tail "0.mlp". Readers rename the start of a module, but seldom
/// this.
std::string tail_of(const std::string& module) {
  std::string tail = module;
  while (!tail.empty() && !fits_pattern(tail, "+([0-9]).*")) {
    tail.erase(0, std::min(tail.find('.'), tail.size() - 1) + 1);
  }
  return tail;
}

std::string pattern_of_tail(const std::string& tail) {
  std::string pattern = R"(re:(.*\.)?)";
  for (const char next : tail) {
    pattern.append(
        std::string_view(R"(\.^$*+?()[]{}|)").find(next) != std::string_view::npos ? 1 : 0, '\\');
    pattern += next;
  }
  return pattern + '$';
}

/// compressed-tensors takes every linear layer that isn't listed for a quantised one. So its list
/// has patterns too, for the modules that a reader renames, and for those that are in no file, as a
/// tied or a new head is.
std::vector<std::string> ignored_modules(std::span<const TensorInfo> tensors,
                                         const std::vector<bool>& is_chosen, bool with_patterns) {
  std::set<std::string> modules{"lm_head"};
  std::set<std::string> chosen_tails;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const std::string module = module_of(tensors[at].name);
    if (is_chosen[at]) {
      chosen_tails.insert(tail_of(module));
    } else if (tensors[at].shape.size() >= 2 &&
               (tensors[at].name.ends_with(".weight") || module.ends_with(".experts"))) {
      modules.insert(module);
    }
  }
  std::set<std::string> patterns{R"(re:(?!(.*\.)?\d+\.).*)"};  // All outside the numbered layers.
  for (const std::string& module : modules) {
    if (const std::string tail = tail_of(module); !tail.empty() && !chosen_tails.contains(tail)) {
      patterns.insert(pattern_of_tail(tail));
    }
  }
  std::vector<std::string> ignored(modules.begin(), modules.end());
  ignored.insert(ignored.end(), patterns.begin(),
                 with_patterns ? patterns.end() : patterns.begin());
  return ignored;
}

}  // namespace

Quantisation::Quantisation(std::span<const TensorInfo> tensors, const SaveOptions& options)
    : block(options.quantize == "fp8-block" ? formats::fp8_block_size : 0),
      is_chosen(match(tensors, options.keep).tensors) {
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
  std::set<std::string> left_alone;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const TensorInfo& tensor = tensors[at];
    // transformers takes the blocks' size from the shapes, and so needs whole blocks.
    const bool is_kept = is_chosen[at];
    is_chosen[at] =
        !is_kept && detail::is_real_float(tensor.dtype) && tensor.shape.size() == 2 &&
        tensor.nbytes != 0 &&
        (block == 0 || (tensor.shape[0] % block == 0 && tensor.shape[1] % block == 0)) &&
        is_named_as_linear(tensor.name);
    if (!is_chosen[at]) {
      left_alone.insert(fused_name(tensor.name));
    }
  }
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    is_chosen[at] = is_chosen[at] && !left_alone.contains(fused_name(tensors[at].name));
  }
  if (std::count(is_chosen.begin(), is_chosen.end(), true) == 0) {
    throw ValueError(fmt::format(
        "the source has nothing to quantise: apart from any that are stored transposed, as GPT-2's "
        "are, no tensor is the weight of a linear layer, such as \"layers.0.mlp.up_proj.weight\"{}",
        block == 0 ? "" : ", with sides that are multiples of 128; fp8-channel takes any shape"));
  }
  config = formats::fp8_config(block != 0, ignored_modules(tensors, is_chosen, block == 0));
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

}  // namespace tonnage::checkpoint
