#include "checkpoint/architectures.hpp"

#include <algorithm>

#include "formats/common.hpp"

namespace tonnage::checkpoint {
namespace {

using formats::has_form;

enum class Fp8 { both, blocks, channels };
enum class Effect { ruled_out, left, renamed, unlisted };

/// Llama's names, which transformers renames others to, and experts, which it stacks.
constexpr const char* unconventional_weights =
    "!(*.@(self_attn.[qkvo]_proj|mlp.@(gate|up|down)_proj|experts.+([0-9]).*).weight)";

}  // namespace

struct Architecture::Exception {
  Effect effect;
  Fp8 scheme;
  /// With blanks between them.
  std::string_view model_types;
  /// A shell pattern of tensors, or for `unlisted` a regular expression of modules.
  const char* pattern;
};

Architecture::Architecture(std::span<const std::string_view> model_types, bool by_blocks) {
  using enum Effect;
  using enum Fp8;
  static constexpr Exception all[] = {
      // These are no plain linear layers.
      {ruled_out, both, "ibert", "*"},
      {ruled_out, blocks, "falcon", "*"},
      // Its experts become modules of their own, which the file has no weights for.
      {ruled_out, channels, "llama4 llama4_text", "*.experts.gate_up_proj"},
      // Their towers get names that have nothing in common with those in the file.
      {ruled_out, channels, "pi0 pi05", "*"},
      // Their layers share weights, and would not share the scales.
      {ruled_out, both, "zamba zamba2", "*"},
      // Their matrices are split, joined or reordered, and the scales don't follow.
      {ruled_out, both,
       "ergo ernie4_5_vl_moe gradium_phonon_tts hrm_text inkling2 inkling2_loop inkling2_loop_text "
       "inkling2_text inkling_mm_model kimi_k25 lara_mini minimax_m3_vl mistral_large4 molmo2 "
       "molmo2_text molmo3 molmo3_text nemo_speechlm param2moe qianfan_ocr radio rf_detr "
       "sarvam_moe "
       "step3p5_vision step3p7 tipsv2 tipsv2_dpt tipsv2_text_model tipsv2_vision_model "
       "unlimited_ocr",
       "*"},
      {ruled_out, blocks, "gte jina_embeddings_v3 nomic_bert", "*"},
      {ruled_out, both, "dinov2 dinov2_with_registers sapiens2", "*.@(weights_in|w12).weight"},

      // transformers keeps these in float32.
      {left, both, "mt5 pop2piano t5 udop umt5", "*.wo.weight"},
      {left, both, "blip-2", "qformer.*"},
      {left, both, "axk2 deepseek_v32 glm_moe_dsa", "*.indexer.weights_proj.weight"},
      {left, blocks, "deepseek_v4 mistral_large4_text",
       "*.@(indexer.weights_proj|compressor.wgate|compressor.wkv).weight"},

      // On a GPU these would stay codes, and the model reads them, or casts to their dtype, itself.
      {left, blocks, "falcon_mamba jamba mamba", "*.dt_proj.weight"},
      {left, blocks, "kosmos-2.5 longt5 pix2struct switch_transformers", "*.wo.weight"},
      {left, blocks, "nllb-moe seamless_m4t seamless_m4t_v2", "*.fc2.weight"},
      {left, blocks, "dots3_note glm5_next glm5_next_text hy_v4 hy_v4_vl_text",
       "*.weights_proj.weight"},
      {left, blocks, "reformer", "*.@(query_key|value).weight"},
      {left, blocks, "wavlm", "*.attention.@([qkv]|out)_proj.weight"},

      // By blocks, transformers renames the modules in the config too.
      {renamed, channels,
       "audio-spectrogram-transformer axk2 bailing_hybrid beit cohere_asr cohere_asr_v2 "
       "conditional_detr cosmos3_omni d_fine deepseek_v4 deformable_detr deit detr dinov2 "
       "dinov2_with_registers dory dots3_note glm5_next glm5_next_text gte hunyuan_vl hy_v3 hy_v4 "
       "hy_v4_vl hy_v4_vl_text ijepa jina_embeddings_v3 kimi_linear laguna lfm3 liquid_codec "
       "lw_detr "
       "maskformer mistral_large4_text nomic_bert pixio pp_doclayout_v2 pp_doclayout_v3 "
       "pp_doclayout_v4 rt_detr rt_detr_v2 sapiens2 segformer swin timesfm2_5 vit vit_mae vit_msn "
       "vivit",
       unconventional_weights},
      {renamed, channels, "cosmos3_edge minicpm5_moe", "*"},

      {unlisted, both, "phimoe", R"(.*\.router)"},
      {unlisted, both, "axk2", R"(.*layernorm\.mlp\..*)"},
      {unlisted, both, "d_fine deformable_detr deimv2 rt_detr_v2", R"((.*\.)?bbox_embed\..*)"},
      // By blocks, whatever is called so is taken for a quantised stack of experts.
      {unlisted, blocks,
       "aria aria_text dbrx granitemoe granitemoehybrid granitemoeshared jetmoe nllb-moe "
       "switch_transformers",
       R"(.*\.experts)"},
  };
  for (const Exception& exception : all) {
    const std::string listed = ' ' + std::string(exception.model_types) + ' ';
    const auto is_listed = [&](std::string_view type) {
      return listed.find(' ' + std::string(type) + ' ') != std::string::npos;
    };
    if (exception.scheme != (by_blocks ? channels : blocks) &&
        std::ranges::any_of(model_types, is_listed)) {
      exceptions_.push_back(&exception);
    }
  }
}

namespace {

bool has_effect(const auto& exceptions, Effect effect, const std::string& tensor) {
  return std::ranges::any_of(exceptions, [&](const auto* exception) {
    return exception->effect == effect && has_form(tensor, exception->pattern);
  });
}

}  // namespace

bool Architecture::rules_out(const std::string& tensor) const {
  return has_effect(exceptions_, Effect::ruled_out, tensor);
}

bool Architecture::leaves(const std::string& tensor) const {
  return has_effect(exceptions_, Effect::left, tensor);
}

bool Architecture::renames(const std::string& tensor) const {
  return has_effect(exceptions_, Effect::renamed, tensor);
}

std::vector<std::string> Architecture::unlisted_modules() const {
  std::vector<std::string> patterns;
  for (const Exception* const exception : exceptions_) {
    if (exception->effect == Effect::unlisted) {
      patterns.push_back(std::string(exception->pattern) + '$');
    }
  }
  return patterns;
}

}  // namespace tonnage::checkpoint
