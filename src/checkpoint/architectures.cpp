#include "checkpoint/architectures.hpp"

#include <algorithm>
#include <array>

#include "formats/common.hpp"

namespace tonnage::checkpoint {

enum class Fp8 { both, blocks, channels };

namespace {

/// The names that transformers renames others to, and experts, which it stacks.
constexpr const char* unconventional_weights =
    "!(*.@(self_attn.[qkvo]_proj|mlp.@(gate|up|down)_proj|self_attn.indexer.weights_proj|"
    "experts.+([0-9]).*).weight)";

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
  static constexpr auto all = std::to_array<Exception>({
      // These are no plain linear layers.
      {ruled_out, both, "ibert", "*"},
      {ruled_out, blocks, "falcon", "*"},
      // Its experts become modules of their own, which the file has no weights for.
      {ruled_out, channels, "llama4 llama4_text", "*.experts.gate_up_proj"},
      // They are renamed so that a config can't tell the quantised modules from the others.
      {ruled_out, channels, "exaone", "*"},
      {ruled_out, both, "maskformer", "*"},
      // compressed-tensors keeps it from casting its own buffer.
      {ruled_out, channels, "ctrl", "*"},
      // transformers takes these parameters for the scales of blocks.
      {ruled_out, blocks, "mimi sam3_tracker_video sam3_video", "*.scale"},
      // Quantised experts need a setting that its config lacks.
      {ruled_out, blocks, "nemotron_h", "*.experts.*"},
      // Their layers share weights, and would not share the scales.
      {ruled_out, both, "diffusion_gemma pe_audio_video zamba zamba2", "*"},
      // Their matrices are split, joined or reordered, and the scales don't follow.
      {ruled_out, both,
       "ergo ernie4_5_vl_moe gradium_phonon_tts hrm_text inkling2 inkling2_loop inkling2_loop_text "
       "inkling2_text inkling_mm_model kimi_k25 lara_mini minimax_m3_vl mistral_large4 molmo2 "
       "molmo2_text molmo3 molmo3_text nemo_speechlm param2moe qianfan_ocr radio rf_detr "
       "sarvam_moe step3p5_vision step3p7 tipsv2 tipsv2_dpt tipsv2_text_model tipsv2_vision_model "
       "unlimited_ocr",
       "*"},
      {ruled_out, blocks, "gte jina_embeddings_v3 nomic_bert", "*"},
      {ruled_out, both, "dinov2 dinov2_with_registers sapiens2", "*"},

      // transformers keeps these in float32.
      {left, both, "mt5 pop2piano t5 udop umt5", "*.wo.weight"},
      {left, both, "blip-2", "qformer.*"},
      {left, both, "kyutai_speech_to_text", "codec_model.*"},
      {left, both, "axk2 deepseek_v32 glm_moe_dsa hy_v4 hy_v4_vl_text",
       "*.indexer.weights_proj.weight"},
      {left, both, "deepseek_v4 mistral_large4_text",
       "*.@(indexer.weights_proj|compressor.wgate|compressor.wkv).weight"},

      // On a GPU these would stay codes, and the model reads them, or casts to their dtype, itself.
      {left, blocks, "falcon_mamba jamba mamba", "*.dt_proj.weight"},
      {left, blocks, "kosmos-2.5 longt5 pix2struct switch_transformers", "*.wo.weight"},
      {left, blocks, "nllb-moe seamless_m4t seamless_m4t_v2", "*.fc2.weight"},
      {left, blocks, "dots3_note glm5_next glm5_next_text", "*.weights_proj.weight"},
      {left, blocks, "reformer", "*.@(query_key|value).weight"},
      {left, blocks, "wavlm", "*.attention.@([qkv]|out)_proj.weight"},

      // By blocks, transformers renames the modules in the config too.
      {renamed, channels,
       "audio-spectrogram-transformer axk2 bailing_hybrid beit cosmos3_omni d_fine "
       "deepseek_v4 deformable_detr deit detr dory glm5_next glm5_next_text gte hunyuan_vl hy_v3 "
       "hy_v4 hy_v4_vl hy_v4_vl_text ijepa jina_embeddings_v3 kimi_linear laguna lfm3 liquid_codec "
       "lw_detr mistral_large4_text nomic_bert pixio pp_doclayout_v2 pp_doclayout_v3 "
       "pp_doclayout_v4 rt_detr rt_detr_v2 segformer swin timesfm2_5 vit vit_mae vit_msn vivit",
       unconventional_weights},
      {renamed, channels, "cosmos3_edge minicpm5_moe", "*"},
      {hidden, channels,
       "cohere_asr cohere_asr_v2 conditional_detr deepseek_ocr2 dots3_note pi0 pi05", "*"},

      {unlisted, both, "phimoe", R"(.*\.router)"},
      {unlisted, both, "axk2", R"(.*layernorm\.mlp\..*)"},
      {unlisted, both, "d_fine deformable_detr deimv2 rt_detr_v2", R"((.*\.)?bbox_embed\..*)"},
      // By blocks, whatever is called so is taken for a quantised stack of experts.
      {unlisted, blocks,
       "aria aria_text dbrx granitemoe granitemoehybrid granitemoeshared jetmoe nllb-moe "
       "switch_transformers",
       R"(.*\.experts)"},
  });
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

bool Architecture::has(Effect effect, const std::string& tensor) const {
  return std::ranges::any_of(exceptions_, [&](const Exception* exception) {
    return exception->effect == effect && formats::has_form(tensor, exception->pattern);
  });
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
