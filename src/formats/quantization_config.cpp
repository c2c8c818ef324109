#include "formats/quantization_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>
#include <utility>

#include "formats/common.hpp"
#include "formats/json.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;
using detail::StoredZeros;
using Json = nlohmann::json;
using Method = Scheme::Method;

constexpr std::size_t max_scaled_numbers = std::size_t{1} << 30;

/// Null if it is missing.
const Json& member(const Json& object, const char* key) {
  static const Json none;
  return object.is_object() && object.contains(key) ? object[key] : none;
}

/// In lower case, and empty if it is missing.
std::string word(const Json& object, const char* key) {
  return member(object, key).is_null() ? "" : detail::lower_case(object[key].get<std::string>());
}

void require_word(const Json& config, const char* key, const char* known) {
  if (const std::string value = word(config, key); !has_form(value, known)) {
    refuse_scheme(fmt::format("the {} {}", key, quote(value)));
  }
}

/// 0 for null and for -1, which both stand for all.
std::size_t size_in(const Json& value) {
  const std::int64_t size =
      value.is_null() ? -1 : json_integer(value, "the size of a block or a group");
  if (size == 0 || size < -1 || std::cmp_greater(size, max_scaled_numbers)) {
    refuse_scheme(fmt::format("a block or a group of {} numbers", size));
  }
  return size == -1 ? 0 : static_cast<std::size_t>(size);
}

Form refused_form(std::string obstacle) { return {.obstacle = std::move(obstacle)}; }

bool is_off(const Json& value) {
  if (value.is_string()) {
    return has_form(value.get<std::string>(), "?(none)");
  }
  return value.is_object() ? std::ranges::all_of(value, &Json::empty)
                           : value.empty() || value == false || value == 0;
}

/// Describes the first field that is switched on, fits `suspect` and doesn't fit `known`. Empty if
/// there is none.
std::string unknown_field(const Json& object, const char* known, const char* suspect = "*") {
  for (const auto& [key, value] : object.items()) {
    if (object.is_object() && !is_off(value) && has_form(key, suspect) && !has_form(key, known)) {
      return "the field " + quote(key);
    }
  }
  return {};
}

/// At a config's top, tools also record how they were run. So a field there counts only if its name
/// speaks of the stored weights.
std::string field_that_changes_weights(const Json& config) {
  return unknown_field(
      config,
      "@(*activation*|act_*|input_*|kv_*|weight_block_size|scale_fmt|scale_dtype|zero_point|"
      "pre_quant_scale|use_ue8m0_for_qscales|transformers_*)",
      "@(weight_*|adapter|packing|*@(scale|zero|rotat|hadamard|transform|permut|swizzl|shuffl|"
      "interleav|transpos|layout|nibble|codebook)*)");
}

void refuse_unless_empty(const std::string& obstacle) {
  if (!obstacle.empty()) {
    refuse_scheme(obstacle);
  }
}

/// A block of null stands for a scale for the tensor or for each row.
Scheme of_fp8(const Json& block) {
  Scheme scheme(Method::fp8);
  if (block.is_null()) {
    scheme.add({});
    scheme.add({.rows = 1});
  } else {
    scheme.add({.rows = size_in(block.at(0)),
                .columns = size_in(block.at(1)),
                .bytes_are_exponents = true});
  }
  scheme.add(Form::mx(4));  // DeepSeek-V4's experts.
  return scheme;
}

Scheme of_transformers_fp8(const Json& config) {
  require_word(config, "scale_fmt", "?(float|float32|ue8m0)");
  require_word(config, "expert_dtype", "?(fp8|fp4)");
  const Json& block = member(config, "weight_block_size");
  return of_fp8(block.is_null() && word(config, "quant_method") == "mxfp8" ? Json{1, 32} : block);
}

Scheme of_mistral(const Json& config) {
  require_word(config, "qformat_weight", "fp8_e4m3");
  return of_fp8(word(config, "qscheme_weight") == "block"
                    ? Json{config.at("block_size_out"), config.at("block_size_in")}
                    : Json());
}

/// `layer` is the config itself, or one of its quantized_layers.
Form modelopt_form(const Json& layer) {
  const auto group_or = [&](std::size_t usual) {
    const Json& own = member(layer, "group_size");
    const Json& of_group =
        member(member(member(member(layer, "config_groups"), "group_0"), "weights"), "group_size");
    return !own.is_null() ? size_in(own) : !of_group.is_null() ? size_in(of_group) : usual;
  };
  const std::string algorithm = word(layer, "quant_algo");
  if (std::string field = field_that_changes_weights(layer); !field.empty()) {
    return refused_form(std::move(field));
  }
  if (algorithm == "fp8") {
    return {};
  }
  if (has_form(algorithm, "@(fp8_per_channel_per_token|w8a16|w8a8_sq_per_channel)")) {
    return {.is_float = algorithm.starts_with("fp8"), .rows = 1};
  }
  if (algorithm == "fp8_pb_wo") {
    return {.rows = group_or(128), .columns = group_or(128)};
  }
  if (has_form(algorithm, "@(nvfp4|nvfp4_awq|w4a16_nvfp4|w4a8_nvfp4_fp8)")) {
    return Form::nvfp4(group_or(16));
  }
  if (has_form(algorithm, "@(mxfp8|mxfp4|w4a16_mxfp4|w4a8_mxfp4_fp8)")) {
    return Form::mx(algorithm == "mxfp8" ? 8 : 4, group_or(32));
  }
  return refused_form("ModelOpt's " + quote(algorithm));
}

Scheme of_modelopt(const Json& config) {
  for (const Json& group : member(config, "config_groups")) {
    if (std::ranges::count(member(group, "targets"), Json("Conv3d")) != 0) {
      refuse_scheme("ModelOpt's flattened Conv3d");
    }
  }
  Scheme scheme(Method::modelopt);
  const std::string algorithm = word(config, "quant_algo");
  if (algorithm == "mixed_precision") {
    for (const auto& [module, layer] : config.at("quantized_layers").items()) {
      scheme.add(modelopt_form(layer), module);
    }
  } else if (!algorithm.empty()) {  // Without one, only the cache of keys and values is quantised.
    scheme.add(modelopt_form(config));
    if (algorithm == "fp8") {
      scheme.add({.rows = 1});
    }
  }
  return scheme;
}

Form compressed_form(const Json& config, const Json& group) {
  const Json& weights = group.at("weights");
  const std::string format = word(word(group, "format").empty() ? config : group, "format");
  const std::string type = word(weights, "type");
  const std::string strategy = word(weights, "strategy");
  if (!has_form(format,
                "?(dense|fakequant|mixed-precision|@(int|float|naive|mxfp8|?(nvfp4-|mxfp4-)pack)-"
                "quantized)")) {
    return refused_form("the format " + quote(format));
  }
  if (!has_form(type, "?(int|float)")) {
    return refused_form("weights of the type " + quote(type));
  }
  if (!has_form(strategy, "@(tensor|channel|group|tensor_group|block)")) {
    return refused_form("the strategy " + quote(strategy));
  }
  Form form{
      .is_float = type == "float",
      .bits = static_cast<std::size_t>(json_integer(weights.at("num_bits"), "num_bits")),
      .rows = strategy == "tensor" ? 0U : 1U,
      .is_symmetric = member(weights, "symmetric") != false,
      .has_second_scale = strategy == "tensor_group",
      .is_reordered = member(weights, "actorder") == "group" || member(weights, "actorder") == true,
      .may_be_plain = format == "dense" || format == "fakequant",
      .obstacle = unknown_field(weights,
                                "@(num_bits|type|symmetric|strategy|group_size|block_structure|"
                                "dynamic|actorder|scale_dtype|zp_dtype|observer*)")};
  if (strategy.ends_with("group")) {
    form.columns = size_in(member(weights, "group_size"));
  } else if (strategy == "block") {
    form.rows = size_in(weights.at("block_structure").at(0));
    form.columns = size_in(weights.at("block_structure").at(1));
  }
  form.is_reordered &= strategy == "group";
  form.bytes_are_exponents = form.is_float && strategy == "group" && form.columns == 32;
  if (form.bits == 0 || form.bits > 8 || (form.is_float && form.bits % 4 != 0)) {
    form.obstacle = fmt::format("weights of {} bits", form.bits);
  }
  return form;
}

Scheme of_compressed_tensors(const Json& config) {
  if (const std::string sparsity = word(member(config, "sparsity_config"), "format");
      !sparsity.empty() && sparsity != "dense") {
    refuse_scheme("the sparse format " + quote(sparsity));
  }
  Scheme scheme(Method::compressed_tensors);
  for (const auto& [name, group] : member(config, "config_groups").items()) {
    if (group.is_array()) {
      refuse_scheme("the preset " + quote(name));
    }
    if (member(group, "weights").is_null()) {
      continue;
    }
    const Form form = compressed_form(config, group);
    for (const Json& target : member(group, "targets")) {
      scheme.add(form, target.get<std::string>());
    }
    if (member(group, "targets").empty()) {
      scheme.add(form);
    }
  }
  return scheme;
}

std::size_t width_in(const Json& value) {
  const std::int64_t bits = json_integer(value, "bits");
  if (bits < 1 || bits > 32) {
    refuse_scheme(fmt::format("weights of {} bits", bits));
  }
  return static_cast<std::size_t>(bits);
}

/// GPTQModel's `dynamic` gives some modules other settings, which their tensors' shapes show.
Scheme of_groups(Method method, const Json& config, const Json& bits, const Json& group) {
  require_word(config, "pack_dtype", "?(torch.)?(int32)");
  const Json& dynamic = member(config, "dynamic");
  if (bits != 4 && (bits != 8 || method == Method::awq) && dynamic.empty()) {
    refuse_scheme(fmt::format("{} of {} bits", method == Method::awq ? "AWQ" : "GPTQ",
                              json_integer(bits, "bits")));
  }
  Scheme scheme(method);
  const auto add = [&](const Json& width, const Json& size) {
    scheme.add({.is_float = false,
                .bits = width_in(width),
                .rows = 1,
                .columns = size_in(size),
                .is_symmetric = false,
                .is_reordered = method == Method::gptq && member(config, "desc_act") == true &&
                                size_in(size) != 0});
  };
  add(bits, group);
  for (const Json& settings : dynamic) {
    refuse_unless_empty(field_that_changes_weights(settings));
    refuse_unless_empty(unknown_field(settings, "", "@(*format|*method|pack_dtype)"));
    const Json& own_bits = member(settings, "bits");
    const Json& own_group = member(settings, "group_size");
    add(own_bits.is_null() ? bits : own_bits, own_group.is_null() ? group : own_group);
  }
  return scheme;
}

/// Empty if it isn't stated.
std::string gptq_format(const Json& config) {
  const std::string format = word(config, "checkpoint_format");
  return member(config, "is_marlin_format") == true ? "marlin"
         : format.empty()                           ? word(config, "format")
                                                    : format;
}

Scheme of_gptq(const Json& config, const Json& own_file) {
  const std::string stated = gptq_format(config);
  const std::string format = gptq_format(own_file).empty() ? stated : gptq_format(own_file);
  if (!stated.empty() && stated != format) {
    throw FormatError(fmt::format("GPTQ's format is {} here, but {} in {}", quote(stated),
                                  quote(format), gptq_entry));
  }
  if (!has_form(format, "?(gptq|gptq_v2)")) {
    refuse_scheme("GPTQ in the format " + quote(format));
  }
  refuse_unless_empty(field_that_changes_weights(own_file));
  const auto names_gptqmodel = [](const Json& each) {
    return member(member(each, "meta"), "quantizer").dump().find("gptqmodel") != std::string::npos;
  };
  Scheme scheme = of_groups(Method::gptq, config, config.at("bits"), config.at("group_size"));
  scheme.stored_zeros = format == "gptq_v2" ? StoredZeros::unchanged
                        : names_gptqmodel(config) || names_gptqmodel(own_file)
                            ? StoredZeros::word_less_ones
                            : StoredZeros::each_less_one;
  return scheme;
}

Scheme of_awq(const Json& config) {
  for (const char* const key : {"version", "format", "checkpoint_format"}) {
    if (const std::string version = word(config, key); !version.empty() && version != "gemm") {
      refuse_scheme("AWQ in the layout " + quote(version));
    }
  }
  if (word(config, "backend") == "llm-awq") {
    refuse_scheme("AWQ in the layout of llm-awq");
  }
  const bool is_own_file = config.contains("w_bit");
  return of_groups(Method::awq, config, config.at(is_own_file ? "w_bit" : "bits"),
                   config.at(is_own_file ? "q_group_size" : "group_size"));
}

Scheme scheme_of_method(const Json& config, const Json& gptq_config) {
  // ModelOpt's config looks like compressed-tensors', so the method comes first.
  const std::string method = word(config, "quant_method");
  if (method == "fp8" || method == "mxfp8") {
    return of_transformers_fp8(config);
  }
  if (method == "fbgemm_fp8") {
    Scheme scheme(Method::fbgemm_fp8);
    scheme.add({.rows = 1});
    return scheme;
  }
  if (method.starts_with("modelopt") || (method.empty() && config.contains("quant_algo"))) {
    return of_modelopt(config);
  }
  if (method == "compressed-tensors" || method == "compressed_tensors") {
    return of_compressed_tensors(config);
  }
  if (method == "gptq" || (method.empty() && config.contains("desc_act"))) {
    return of_gptq(config, gptq_config);
  }
  if (method == "awq" || (method.empty() && config.contains("w_bit"))) {
    return of_awq(config);
  }
  if (method.empty() && config.contains("qformat_weight")) {
    return of_mistral(config);
  }
  if (method != "mxfp4" && method != "bitsandbytes" && member(config, "load_in_4bit") != true &&
      member(config, "load_in_8bit") != true) {
    refuse_scheme(method.empty() ? "a scheme that has no quant_method"
                                 : "the method " + quote(method));
  }
  return Scheme(Method::by_tensors);
}

Form comfy_form(const Json& marker) {
  const std::string format = word(marker, "format");
  Form form;
  if (format == "nvfp4" || format == "mxfp8") {
    form = format == "nvfp4" ? Form::nvfp4() : Form::mx(8);
    form.is_tiled = true;
  } else if (format == "int8_tensorwise") {
    form.is_float = false;
  } else if (!has_form(format, "@(fp8|float8_e4m3fn|float8_e5m2)")) {
    return refused_form("ComfyUI's format " + quote(format));
  }
  for (const Json* const fields : {&marker, &member(marker, "params")}) {
    if (std::string field =
            unknown_field(*fields,
                          "@(format|params|full_precision_matrix_mult|convrot_groupsize|per_row|"
                          "group_size|orig_dtype|orig_shape|*activation*|input_*)");
        !field.empty()) {
      return refused_form(std::move(field));
    }
    if (const Json& group = member(*fields, "group_size");
        form.is_tiled && !group.is_null() && group != form.columns) {
      return refused_form(fmt::format("{} with a group_size of {}", format, size_in(group)));
    }
  }
  for (const Json& length : member(marker, "orig_shape")) {
    form.shape.push_back(size_in(length));
  }
  return form;
}

/// Gives `read` a function that parses JSON.
template <class Read>
auto reading_config(const Read& read) {
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, const Json& /*value*/) {
    if (depth > 64) {
      throw FormatError("the quantisation's config is nested more than 64 deep");
    }
    return true;
  };
  try {
    return read([&](std::string_view json) { return Json::parse(json, limit_depth); });
  } catch (const Json::exception& error) {
    throw FormatError("the quantisation's config is malformed: " + quote(error.what()));
  }
}

}  // namespace

Scheme parse_scheme(std::string_view json, std::string_view gptq_json) {
  return reading_config([&](const auto& parse) {
    const Json whole = parse(json);
    const bool is_wrapped = whole.contains("quantization") && !whole.contains("quant_method");
    const Json& config = is_wrapped ? whole["quantization"] : whole;
    if (config.is_null()) {
      return Scheme();
    }
    Scheme scheme = scheme_of_method(config, gptq_json.empty() ? Json() : parse(gptq_json));
    refuse_unless_empty(field_that_changes_weights(config));
    scheme.finish();
    return scheme;
  });
}

Scheme parse_comfy_layers(std::string_view json) {
  return reading_config([&](const auto& parse) {
    const Json metadata = parse(json);
    refuse_unless_empty(field_that_changes_weights(metadata));
    if (const Json& version = member(metadata, "format_version");
        !version.is_null() && !has_form(version.dump(), "?(\")1?(.*|\")")) {
      refuse_scheme("the format_version " + quote(version.dump()));
    }
    Scheme scheme(Method::comfy);
    for (const auto& [module, marker] : metadata.at("layers").items()) {
      scheme.add(comfy_form(marker.is_string() ? Json{{"format", marker}} : marker), module);
    }
    scheme.finish();
    return scheme;
  });
}

Form parse_comfy_marker(std::string_view json) {
  return reading_config([&](const auto& parse) { return comfy_form(parse(json)); });
}

}  // namespace tonnage::formats
