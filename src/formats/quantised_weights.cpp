#include "formats/quantised_weights.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"
#include "formats/gguf.hpp"
#include "formats/json.hpp"
#include "formats/leftovers.hpp"
#include "formats/scaled_weights.hpp"

namespace tonnage::formats {
namespace {

using detail::Codec;
using detail::divide_up;
using detail::Plane;
using detail::Quantised;
using detail::quote;
using detail::ScaleType;
using Method = Scheme::Method;

Plane transposed(Plane plane) {
  std::swap(plane.row_stride, plane.column_stride);
  std::swap(plane.cell_rows, plane.cell_columns);
  return plane;
}

void take_gguf_scale(WeightParts& parts, Quantised& weight, const Shape& shape) {
  const std::string& name = parts.current->name;
  const TensorInfo* const scale =
      leaf_of(name) == "weight" ? parts.find(stem_of(name) + "scale") : nullptr;
  if (scale == nullptr) {
    return;
  }
  const std::size_t count = shape.size() == 3 && count_in(*scale) != 1 ? shape[0] : 1;
  if (parts.current->encoding().name != "nvfp4" &&
      !multiplies_weight(parts.listing(), *scale, shape)) {
    return;
  }
  weight.second_scales = parts.take_floats(*scale, count);
  weight.second_scales.cell_bytes = sizeof(float);
  if (count > 1) {
    separate_matrices(weight, count, true);
  }
}

FoundWeight gguf_weight(WeightParts& parts) {
  const TensorInfo& blocks = *parts.current;
  const Place& place = parts.listing().places[parts.number_of(blocks)];
  const detail::Side start{.start = place.offset,
                           .file = static_cast<std::uint32_t>(place.file + 1)};
  const Shape shape = original_shape(parts.listing(), blocks);
  // Blocks that run across the ends of rows are those of one long row.
  const bool has_rows = shape.back() % blocks.encoding().block_numbers == 0;
  const Shape matrix = has_rows ? shape : Shape{detail::element_count(shape, DType::uint8).value()};
  Quantised weight = detail::weight_of_blocks(blocks.encoding(), matrix, start);
  take_gguf_scale(parts, weight, matrix);
  return {blocks.name, parts.number_of(blocks), Layout::row_major(shape), weight};
}

/// The size of a group that gives a weight that many groups. `order` overrules it.
std::uint32_t gptq_group(const WeightParts& parts, const Scheme& scheme, std::size_t in,
                         std::size_t groups, const TensorInfo* order) {
  std::vector<std::uint32_t> sizes;
  for (const Form& form : scheme.forms_for({})) {
    sizes.push_back(cell_size(form.columns, in));
  }
  const std::uint32_t usual = sizes.at(0);
  std::erase_if(sizes, [&](std::uint32_t size) { return divide_up(in, size) != groups; });
  if (order == nullptr && !sizes.empty() && std::ranges::min(sizes) != std::ranges::max(sizes)) {
    parts.refuse("has scales that fit two of the config's sizes of a group");
  }
  return sizes.empty() ? usual : sizes[0];
}

/// The bits of a code. It is that one of the config's widths which gives each scale a zero point.
std::size_t gptq_bits(const WeightParts& parts, const Scheme& scheme, const TensorInfo& scales,
                      const TensorInfo& zeros) {
  const std::vector<Form> forms = scheme.forms_for({});
  if (scales.shape.size() != 2 || zeros.shape.size() != 2 || scales.shape[0] != zeros.shape[0]) {
    return forms.at(0).bits;  // The caller names the part that is misshapen.
  }
  const std::size_t out = scales.shape[1];
  const std::size_t words = zeros.shape[1];
  std::set<std::size_t> widths;
  for (const Form& form : forms) {
    if (divide_up(out * form.bits, 32) == words) {
      widths.insert(form.bits);
    }
  }
  if (widths.size() > 1) {
    parts.refuse(fmt::format("has zero points that fit weights of {} bits, and the config has each",
                             fmt::join(widths, " and of ")));
  }
  if (widths.empty() && out >= 32) {
    parts.refuse(
        fmt::format("has weights of {} bits by the shapes of {} and {}, but not by its config",
                    words * 32 / out, quote(zeros.name), quote(scales.name)));
  }
  return widths.empty() ? forms.at(0).bits : *widths.begin();
}

// Both store [in, out]. GPTQ packs its words along the first axis, so here its planes are
// transposed.
FoundWeight gptq_or_awq_weight(WeightParts& parts, const Scheme& scheme) {
  const TensorInfo& codes = *parts.current;
  const bool is_awq = scheme.method == Method::awq;
  if (!is_awq && scheme.method != Method::gptq) {
    parts.refuse("is packed as GPTQ or AWQ packs, but no config.json beside it declares which");
  }
  if (codes.dtype != DType::int32 || codes.shape.size() != 2 || codes.nbytes == 0) {
    parts.refuse_part(codes, "a matrix of int32");
  }
  const std::string stem = stem_of(codes.name);
  const TensorInfo& scales = parts.need(stem + "scales");
  const TensorInfo& zeros = parts.need(stem + "qzeros");
  const std::size_t bits = gptq_bits(parts, scheme, scales, zeros);
  if (bits != 4 && (bits != 8 || is_awq)) {
    parts.refuse(fmt::format("has weights of {} bits, which Tonnage can't decode", bits));
  }
  const std::uint32_t per_word = bits == 4 ? 8 : 4;
  const std::size_t in = codes.shape[0] * (is_awq ? 1 : per_word);
  const std::size_t out = codes.shape[1] * (is_awq ? per_word : 1);
  const TensorInfo* const order = is_awq ? nullptr : parts.find(stem + "g_idx");
  const std::size_t stored_groups = scales.shape.empty() ? 0 : scales.shape[0];
  const std::uint32_t group = gptq_group(parts, scheme, in, stored_groups, order);
  const std::size_t groups = order != nullptr ? stored_groups : divide_up(in, group);
  if (!is_awq && group % 8 != 0) {
    parts.refuse(fmt::format("has groups of {}, and Tonnage decodes only multiples of 8", group));
  }
  if (order == nullptr && scheme.forms_for({})[0].is_reordered) {
    parts.need(stem + "g_idx");
  }
  Quantised weight{.rows = in,
                   .columns = out,
                   .codec = Codec::awq,
                   .scale_type = scale_type_of(parts, scales),
                   .stored_zeros = scheme.stored_zeros};
  weight.codes = parts.take(codes, codes.shape[1], 4, is_awq ? 1 : per_word, is_awq ? per_word : 1);
  weight.scales = parts.take_matrix(scales, scales.dtype, {groups, out}, group, 1);
  weight.zeros =
      parts.take_matrix(zeros, DType::int32, {groups, divide_up(out, per_word)}, group, per_word);
  if (!is_awq) {
    std::swap(weight.rows, weight.columns);
    weight.codec = bits == 4 ? Codec::uint4 : Codec::gptq8;
    for (Plane* const plane : {&weight.codes, &weight.scales, &weight.zeros}) {
      *plane = transposed(*plane);
    }
  }
  if (order != nullptr) {
    reorder_groups(parts, weight, *order, groups);
  }
  FoundWeight found{stem + "weight", parts.number_of(codes),
                    Layout::row_major({weight.rows, weight.columns}), weight};
  // An embedding is [in, out] in the model too.
  if (is_awq != has_form(stem,
                         "?(*.)@(embed_tokens*([!.])|embed_in|wte|wpe|shared|"
                         "?(*([!.])_)embedding?(s)).")) {
    found.transpose();
  }
  return found;
}

struct FourBitState {
  Shape shape;
  std::size_t block = 0;
  std::size_t nested_block = 0;
  float nested_offset = 0;
};

FourBitState take_four_bit_state(WeightParts& parts) {
  const std::string start = parts.current->name + ".quant_state.bitsandbytes__";
  const TensorInfo* const of_fp4 = parts.find(start + "fp4");
  const TensorInfo& stated = of_fp4 != nullptr ? *of_fp4 : parts.need(start + "nf4");
  parts.take(stated, 1, 1, 1, 1);
  FourBitState state;
  try {
    const auto json = nlohmann::json::parse(stated.nbytes <= 4096 ? parts.read(stated) : "");
    const auto size_in = [&](const nlohmann::json& value) {
      return static_cast<std::size_t>(json_integer(value, "a size in " + quote(stated.name)));
    };
    for (const nlohmann::json& length : json.at("shape")) {
      state.shape.push_back(size_in(length));
    }
    state.block = size_in(json.at("blocksize"));
    if (json.contains("nested_blocksize")) {
      state.nested_block = size_in(json["nested_blocksize"]);
      state.nested_offset = json.at("nested_offset").get<float>();
    }
    for (const auto& [key, value] : json.items()) {
      if (!has_form(key, "@(quant_type|shape|nested_offset|?(nested_)@(blocksize|dtype))")) {
        parts.refuse(fmt::format("has the field {} in {}, which Tonnage doesn't understand",
                                 quote(key), quote(stated.name)));
      }
    }
  } catch (const nlohmann::json::exception&) {
    parts.refuse_part(stated, "bitsandbytes' JSON of a shape and a block size");
  }
  return state;
}

/// bitsandbytes' blocks run over the flattened weight, which is therefore one row.
FoundWeight four_bit_weight(WeightParts& parts) {
  const TensorInfo& codes = *parts.current;
  const std::string& name = codes.name;
  const auto [shape, block, nested_block, nested_offset] = take_four_bit_state(parts);
  constexpr std::size_t max_block = 32768;
  Quantised weight{.rows = 1,
                   .columns = detail::element_count(shape, DType::float64).value_or(SIZE_MAX),
                   .codec = Codec::table4,
                   .nested_offset = nested_offset};
  if (block == 0 || block % 8 != 0 || block > max_block || nested_block > max_block ||
      shape.size() > max_axes ||
      codes.nbytes != detail::round_up(divide_up(weight.columns, 2), element_size(codes.dtype))) {
    parts.refuse(fmt::format("has {} bytes, which aren't the shape {} in blocks of {}",
                             codes.nbytes, shape, block));
  }
  const std::size_t blocks = divide_up(weight.columns, block);
  weight.codes = parts.take(codes, codes.nbytes, 1, 1, 2);
  weight.table = parts.take_floats(parts.need(name + ".quant_map"), 16);
  weight.scales = parts.take_matrix(parts.need(name + ".absmax"),
                                    nested_block != 0 ? DType::uint8 : DType::float32, {blocks}, 1,
                                    static_cast<std::uint32_t>(block));
  if (nested_block != 0) {
    weight.scale_type = ScaleType::nested;
    weight.scale_table = parts.take_floats(parts.need(name + ".nested_quant_map"), 256);
    weight.second_scales = parts.take_matrix(parts.need(name + ".nested_absmax"), DType::float32,
                                             {divide_up(blocks, nested_block)}, 1,
                                             static_cast<std::uint32_t>(block * nested_block));
  }
  return {name, parts.number_of(codes), Layout::row_major(shape), weight};
}

/// bitsandbytes' LLM.int8(), which stores each row's largest magnitude.
FoundWeight eight_bit_weight(WeightParts& parts, const TensorInfo& peaks) {
  const TensorInfo& codes = *parts.current;
  if (codes.dtype != DType::int8 || codes.shape.size() != 2) {
    parts.refuse_part(codes, "a matrix of int8");
  }
  if (const TensorInfo* const format = parts.find(codes.name + "_format")) {
    if (!parts.holds_only(*format, 0)) {
      parts.refuse(fmt::format("is in a tiled layout by {}, which Tonnage can't decode",
                               quote(format->name)));
    }
    parts.use(*format);
  }
  parts.take_floats(peaks, codes.shape[0]);
  const Quantised weight{.rows = codes.shape[0],
                         .columns = codes.shape[1],
                         .codec = Codec::int8,
                         .zero = 128,
                         .last_factor = 1.0F / 127,
                         .codes = parts.take(codes, codes.shape[1], 1, 1, 1),
                         .scales = parts.take(peaks, 1, sizeof(float), 1, Plane::all)};
  return {codes.name, parts.number_of(codes), Layout::row_major(codes.shape), weight};
}

/// Nothing if the current tensor isn't the codes of a weight.
std::optional<FoundWeight> find_weight(WeightParts& parts, const Scheme& scheme) {
  const TensorInfo& codes = *parts.current;
  const std::string leaf = leaf_of(codes.name);
  if (codes.encoding().has_scales) {
    return codes.encoding().codec ? std::optional(gguf_weight(parts)) : std::nullopt;
  }
  if (parts.find(codes.name + ".absmax") != nullptr ||
      parts.find(codes.name + ".quant_map") != nullptr) {
    return four_bit_weight(parts);
  }
  if (const TensorInfo* const peaks = parts.find(stem_of(codes.name) + "SCB");
      peaks != nullptr && leaf == "weight") {
    return eight_bit_weight(parts, *peaks);
  }
  return leaf == "qweight" ? gptq_or_awq_weight(parts, scheme) : find_scaled_weight(parts, scheme);
}

/// The tools that quantise GPT-2's Conv1D first make it a linear layer, by transposing its weight.
bool was_conv1d(const WeightParts& parts, const Scheme& scheme, const FoundWeight& weight) {
  const bool is_by_such_a_tool = scheme.method == Method::gptq || scheme.method == Method::awq ||
                                 scheme.method == Method::modelopt ||
                                 parts.find(weight.name + ".absmax") != nullptr ||
                                 weight.quantised.last_factor != 1;
  if (!is_by_such_a_tool || weight.layout.rank() != 2 ||
      !has_form(weight.name, "?(*.)@(c_attn|q_attn|c_proj|c_fc).weight")) {
    return false;
  }
  if (scheme.conv1d == Scheme::Conv1d::unknown && has_form(weight.name, "?(*.)h.+([0-9]).*")) {
    parts.refuse("may be stored transposed, which only the model_type in a config.json can tell");
  }
  return scheme.conv1d == Scheme::Conv1d::present;
}

}  // namespace

std::vector<FoundWeight> find_weights(WeightParts& parts, const Scheme& scheme) {
  std::vector<FoundWeight> weights;
  for (const TensorInfo& tensor : parts.listing().tensors) {
    parts.current = &tensor;
    std::optional<FoundWeight> weight = find_weight(parts, scheme);
    if (!weight) {
      continue;
    }
    if (weight->name != tensor.name && parts.find(weight->name) != nullptr) {
      parts.refuse(
          fmt::format("would be decoded to {}, which is there already", quote(weight->name)));
    }
    if (was_conv1d(parts, scheme, *weight)) {
      weight->transpose();
    }
    parts.use(tensor);
    weights.push_back(std::move(*weight));
  }
  judge_leftovers(parts, scheme, weights);
  return weights;
}

}  // namespace tonnage::formats
