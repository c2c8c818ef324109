#include "formats/leftovers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"
#include "formats/gguf.hpp"

namespace tonnage::formats {
namespace {

// Patterns of leaves.
constexpr const char* activation_leaves =
    "@(@(input|output|activation|act|prob|q|k|v|kv)_?(global_)@(scale|zero_point)?(_ub|_2|_inv)|"
    "scale_input|qscale_act|*_activation_scale|*_input_scale)";
constexpr const char* activation_leaves_beside_codes = "@([kv]_bias|input_amax|output_amax)";
constexpr const char* weight_scale_leaves =
    "@(weight_*scale*|*_weight_scale*|*_scale_inv|scale_weight|qscale_weight)";
constexpr const char* weight_state_leaves =
    "@(weight_@(zero_point|shape|g_idx|format)|qzeros|g_idx|?(nested_)@(absmax|quant_map)|"
    "bitsandbytes__*|SCB|W_q|pre_quant_scale|comfy_quant)";

/// A part's name adds no more than this to its weight's.
constexpr std::size_t max_suffix_bytes = 100;

/// Whether a tensor that wasn't decoded would be wrong if a scale lay beside it.
bool may_be_codes(const TensorInfo& tensor, bool is_model_quantised) {
  if (tensor.shape.size() < 2 || tensor.encoding().has_scales) {
    return false;
  }
  if (element_size(tensor.dtype) != 1) {
    return is_model_quantised && (tensor.dtype == DType::int32 || tensor.dtype == DType::uint32);
  }
  return detail::is_real_float(tensor.dtype) || !tensor.encoding().is_plain ||
         leaf_of(tensor.name) == "weight" || stem_of(tensor.name).ends_with("weight.") ||
         tensor.dtype == DType::int8 || (is_model_quantised && tensor.dtype != DType::bool_);
}

class LeftoverJudge {
 public:
  LeftoverJudge(WeightParts& parts, const Scheme& scheme, std::span<const FoundWeight> weights)
      : parts_(parts),
        scheme_(scheme),
        is_quantised_(scheme.method != Scheme::Method::none || !weights.empty()) {
    for (const FoundWeight& weight : weights) {
      note_owner(weight.name, parts.listing().tensors[weight.tensor]);
    }
    for (const TensorInfo& tensor : parts.listing().tensors) {
      if (!is_used(tensor) && may_be_codes(tensor, is_quantised_ && !scheme.is_own)) {
        note_owner(tensor.name, tensor);
      }
    }
  }

  void judge(const TensorInfo& tensor) {
    if (is_used(tensor)) {
      return;
    }
    parts_.current = &tensor;
    const TensorInfo* const codes = codes_beside(tensor);
    const bool is_beside_decoded = codes != nullptr && is_used(*codes);
    if (leaf_of(tensor.name) == "scaled_fp8" || is_of_activations(tensor, is_beside_decoded)) {
      parts_.use(tensor);
    } else if (codes != nullptr && !is_models_own(tensor, *codes)) {
      parts_.current = codes;
      parts_.refuse(
          fmt::format("has {} beside it, which could change its values, and which "
                      "Tonnage doesn't understand",
                      detail::quote(tensor.name)));
    } else {
      judge_orphan(tensor);
    }
  }

 private:
  bool is_used(const TensorInfo& tensor) const { return parts_.used()[parts_.number_of(tensor)]; }

  void note_owner(const std::string& name, const TensorInfo& codes) {
    const bool is_whole_module = leaf_of(name) == "weight" || stem_of(name).ends_with("weight.");
    const std::size_t end = name.ends_with("_packed") ? name.rfind('_') : name.size();
    (is_whole_module ? by_stem_[stem_of(name)] : by_name_[name.substr(0, end)]) = &codes;
  }

  /// The codes of the weight that a tensor's name ties it to, or null. Those of "a.weight" have
  /// "a.x", "a.weight.x", "a.weight_x.y", "a_scale", "a.x.scale" and "scales.a.weight". Those of
  /// "a.up" have "a.up_x", "a.up.x" and "a.scale_up".
  const TensorInfo* codes_beside(const TensorInfo& tensor) const {
    const std::string& name = tensor.name;
    const auto in = [&](const auto& owners, const std::string& key) -> const TensorInfo* {
      const auto found = owners.find(key);
      return found != owners.end() && found->second != &tensor ? found->second : nullptr;
    };
    const std::string stem = stem_of(name);
    const TensorInfo* codes = in(by_stem_, stem);
    const std::size_t first = name.size() - std::min(name.size(), max_suffix_bytes);
    for (std::size_t at = name.find_first_of("._", first);
         codes == nullptr && at != std::string::npos; at = name.find_first_of("._", at + 1)) {
      const std::string rest = name.substr(at + 1);
      codes = in(by_name_, name.substr(0, at));
      if (codes == nullptr &&
          has_form(rest, name[at] == '.' ? "@(weight[._]*|*_quantizer.*|*scale*)"
                                         : "?(weight_|w_)scale*([!.])")) {
        codes = in(by_stem_, name.substr(0, at) + '.');
      }
      if (codes == nullptr && has_form(name.substr(0, at), "*(_)?(weight_)scale?(s)?(_)")) {
        codes = in(by_stem_, leaf_of(rest) == "weight" ? stem_of(rest) : rest + '.');
      }
      if (codes == nullptr && at > stem.size() && name.find("scale", stem.size()) < at) {
        codes = in(by_name_, stem + rest);
      }
    }
    return codes;
  }

  /// A model's own parameters have such names too, but those are seldom one number.
  bool is_of_activations(const TensorInfo& tensor, bool is_beside_decoded) const {
    const std::string leaf = leaf_of(tensor.name);
    const bool is_by_head = scheme_.method == Scheme::Method::compressed_tensors &&
                            tensor.shape.size() == 3 && count_in(tensor) == tensor.shape[0];
    if ((is_beside_decoded && !scheme_.is_own &&
         (has_form(leaf, activation_leaves) || has_form(leaf, activation_leaves_beside_codes))) ||
        (is_quantised_ && has_form(tensor.name, "*@(input|output|bmm|softmax)_quantizer._amax"))) {
      return true;
    }
    return is_quantised_ && (count_in(tensor) == 1 || is_by_head) &&
           has_form(leaf, activation_leaves);
  }

  bool is_models_own(const TensorInfo& tensor, const TensorInfo& codes) const {
    const std::string leaf = leaf_of(tensor.name);
    // Gemma 4 clamps its activations, and an adapter in GGUF has two matrices for each weight.
    if (has_form(leaf, "@(input|output)_@(min|max)") ||
        (codes.encoding().has_scales && has_form(tensor.name, "*.weight.lora_[ab]"))) {
      return true;
    }
    if (leaf.starts_with("weight") || stem_of(tensor.name).ends_with("weight.")) {
      return false;
    }
    // A model that was merely cast to fp8 has all its parameters so. In GGUF, a scale that doesn't
    // fit the weight is a parameter of the architecture.
    const bool is_cast_too =
        !is_used(codes) && tensor.dtype == codes.dtype && leaf.find("scale") == std::string::npos;
    return leaf.ends_with("bias") || is_cast_too || scheme_.is_own ||
           (codes.encoding().has_scales && leaf == "scale");
  }

  /// Whether the config says that a module's weight is stored unquantised, with scales for later.
  bool is_yet_to_be_quantised(const std::string& stem) const {
    return std::ranges::any_of(scheme_.forms_for(stem.substr(0, stem.size() - 1)),
                               &Form::may_be_plain);
  }

  /// Whether a tensor "scale" is DeepSeek's or llama.cpp's, and no parameter of the model's.
  bool would_multiply(const TensorInfo& scale, const TensorInfo& weight) const {
    const bool is_gguf = !parts_.listing().metadata_types.empty();
    return is_gguf ? weight.encoding().is_plain &&
                         multiplies_weight(parts_.listing(), scale, weight.shape)
                   : scheme_.method == Scheme::Method::fp8 && !scheme_.is_own &&
                         scale.shape.size() >= 2;
  }

  /// For a tensor with no codes beside it, whose name may still be that of a weight's part.
  void judge_orphan(const TensorInfo& tensor) {
    const std::string stem = stem_of(tensor.name);
    const std::string leaf = leaf_of(tensor.name);
    const TensorInfo* const weight = parts_.find(stem + "weight");
    const bool is_beside_matrix = weight != nullptr && weight->shape.size() >= 2;
    const bool is_beside_plain = is_beside_matrix && detail::is_real_float(weight->dtype);
    const Scheme::Method method = scheme_.method;
    // AutoAWQ divides some activations by their "scales", which the plain model has no place for.
    const bool is_scale = has_form(leaf, weight_scale_leaves) ||
                          (leaf == "scales" && method == Scheme::Method::awq) ||
                          (leaf == "scale" && is_beside_matrix && would_multiply(tensor, *weight));
    const bool is_state = has_form(leaf, weight_state_leaves) ||
                          (method == Scheme::Method::compressed_tensors && !scheme_.is_own &&
                           has_form(leaf, "*_proj_?(global_)scale")) ||
                          (leaf == "scales" && is_beside_matrix && !is_beside_plain) ||
                          (leaf.ends_with("scales") && tensor.dtype == DType::uint8) ||
                          (is_quantised_ && tensor.encoding().name == "F8_E8M0");
    if (!is_scale && !is_state) {
      return;
    }
    if ((is_beside_plain && is_yet_to_be_quantised(stem)) ||
        (is_scale && (is_beside_plain || leaf == "scales") && parts_.holds_only(tensor, 1))) {
      if (is_quantised_) {
        parts_.use(tensor);
      }
      return;
    }
    parts_.refuse(
        is_beside_plain
            ? fmt::format("belongs to a quantised weight, but {} is {}, so it isn't clear whether "
                          "that has been decoded",
                          detail::quote(weight->name), weight->encoding().name)
            : "belongs to a quantised weight that is missing, or of a scheme that Tonnage can't "
              "decode");
  }

  WeightParts& parts_;
  const Scheme& scheme_;
  bool is_quantised_;
  // The codes of weights that are all of their module, and of those that share it.
  std::unordered_map<std::string, const TensorInfo*> by_stem_;
  std::unordered_map<std::string, const TensorInfo*> by_name_;
};

}  // namespace

void judge_leftovers(WeightParts& parts, const Scheme& scheme,
                     std::span<const FoundWeight> weights) {
  LeftoverJudge judge(parts, scheme, weights);
  for (const TensorInfo& tensor : parts.listing().tensors) {
    judge.judge(tensor);
  }
}

}  // namespace tonnage::formats
