#include "formats/quantization_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>

#include "formats/json.hpp"

namespace tonnage::formats {
namespace {

using Json = nlohmann::json;
using Method = Scheme::Method;

constexpr std::size_t max_scaled_numbers = std::size_t{1} << 30;

[[noreturn]] void refuse_scheme(std::string_view what) {
  throw FormatError(
      fmt::format("the model is quantised with {}, which Tonnage can't decode", what));
}

/// Null if it is missing.
const Json& member(const Json& object, const char* key) {
  static const Json none;
  return object.is_object() && object.contains(key) ? object[key] : none;
}

/// In lower case, and empty if it is missing.
std::string word(const Json& object, const char* key) {
  std::string text = member(object, key).is_null() ? "" : object[key].get<std::string>();
  std::ranges::transform(text, text.begin(), [](unsigned char next) { return std::tolower(next); });
  return text;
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

Scheme of_fp8(const Json& config) {
  const Json& block = member(config, "weight_block_size");
  return {Method::by_tensors, block.is_null() ? std::vector<Scaling>()
                                              : std::vector{Scaling{true, 8, size_in(block.at(0)),
                                                                    size_in(block.at(1))}}};
}

Scheme of_modelopt(const Json& config) {
  const std::string algorithm = word(config, "quant_algo");
  if (algorithm == "nvfp4") {
    const Json& group = member(config, "group_size");
    return {Method::by_tensors, {{true, 4, 1, group.is_null() ? 16 : size_in(group)}}};
  }
  if (algorithm != "fp8" && algorithm != "fp8_per_channel_per_token") {
    refuse_scheme("ModelOpt's " + detail::quote(algorithm));
  }
  return {Method::by_tensors};
}

Scheme of_compressed_tensors(const Json& config) {
  if (const std::string sparsity = word(member(config, "sparsity_config"), "format");
      !sparsity.empty() && sparsity != "dense") {
    refuse_scheme("the sparse format " + detail::quote(sparsity));
  }
  if (!member(config, "transform_config").empty()) {
    refuse_scheme("a transform_config that rotates its weights");
  }
  if (word(config, "format").starts_with("marlin")) {
    refuse_scheme("the format " + detail::quote(word(config, "format")));
  }
  Scheme scheme{Method::by_tensors};
  for (const Json& group : member(config, "config_groups")) {
    const Json& weights = member(group, "weights");
    if (weights.is_null()) {
      continue;
    }
    const std::string strategy = word(weights, "strategy");
    Scaling scaling{word(weights, "type") == "float",
                    static_cast<std::size_t>(json_integer(weights.at("num_bits"), "num_bits")),
                    strategy == "tensor" ? 0U : 1U, 0, member(weights, "symmetric") != false};
    if (strategy == "group" || strategy == "tensor_group") {
      scaling.columns = size_in(member(weights, "group_size"));
    } else if (strategy == "block") {
      scaling.rows = size_in(weights.at("block_structure").at(0));
      scaling.columns = size_in(weights.at("block_structure").at(1));
    } else if (strategy != "tensor" && strategy != "channel") {
      refuse_scheme("the strategy " + detail::quote(strategy));
    }
    if (scaling.bits != 4 && scaling.bits != 8) {
      refuse_scheme(fmt::format("weights of {} bits", scaling.bits));
    }
    scheme.scalings.push_back(scaling);
  }
  return scheme;
}

Scheme of_groups(Method method, const Json& bits, const Json& group) {
  if (bits != 4) {
    refuse_scheme(fmt::format("{} of {} bits", method == Method::awq ? "AWQ" : "GPTQ",
                              json_integer(bits, "bits")));
  }
  return {method, {{false, 4, 1, size_in(group), false}}};
}

Scheme of_gptq(const Json& config) {
  std::string format = word(config, "checkpoint_format");
  format = member(config, "is_marlin_format") == true ? "marlin"
           : format.empty()                           ? word(config, "format")
                                                      : format;
  if (!format.empty() && format != "gptq" && format != "gptq_v2") {
    refuse_scheme("GPTQ in the format " + detail::quote(format));
  }
  return of_groups(format == "gptq_v2" ? Method::gptq_v2 : Method::gptq, config.at("bits"),
                   config.at("group_size"));
}

Scheme of_awq(const Json& config) {
  for (const char* const key : {"version", "format"}) {
    if (const std::string version = word(config, key); !version.empty() && version != "gemm") {
      refuse_scheme("AWQ in the layout " + detail::quote(version));
    }
  }
  if (word(config, "backend") == "llm-awq") {
    refuse_scheme("AWQ in the layout of llm-awq");
  }
  const bool is_own_file = config.contains("w_bit");
  return of_groups(Method::awq, config.at(is_own_file ? "w_bit" : "bits"),
                   config.at(is_own_file ? "q_group_size" : "group_size"));
}

Scheme scheme_of(const Json& config) {
  // ModelOpt's config looks like compressed-tensors', so the method comes first.
  const std::string method = word(config, "quant_method");
  if (method == "fp8") {
    return of_fp8(config);
  }
  if (method == "modelopt" || (method.empty() && config.contains("quant_algo"))) {
    return of_modelopt(config);
  }
  if (method.empty() && config.contains("quantization")) {
    return of_modelopt(config["quantization"]);
  }
  if (method == "compressed-tensors") {
    return of_compressed_tensors(config);
  }
  if (method == "gptq" || (method.empty() && config.contains("desc_act"))) {
    return of_gptq(config);
  }
  if (method == "awq" || (method.empty() && config.contains("w_bit"))) {
    return of_awq(config);
  }
  if (member(config, "load_in_8bit") == true) {
    refuse_scheme("bitsandbytes in 8 bits");
  }
  if (method != "mxfp4" && method != "fbgemm_fp8" && method != "bitsandbytes" &&
      member(config, "load_in_4bit") != true) {
    refuse_scheme(method.empty() ? "a scheme that has no quant_method"
                                 : "the method " + detail::quote(method));
  }
  return {Method::by_tensors};
}

}  // namespace

Scheme parse_scheme(std::string_view json) {
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, const Json& /*value*/) {
    if (depth > 64) {
      throw FormatError("the quantisation's config is nested more than 64 deep");
    }
    return true;
  };
  try {
    return scheme_of(Json::parse(json, limit_depth));
  } catch (const Json::exception& error) {
    throw FormatError("the quantisation's config is malformed: " + detail::quote(error.what()));
  }
}

}  // namespace tonnage::formats
