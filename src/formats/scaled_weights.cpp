#include "formats/scaled_weights.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>
#include <utility>

#include "formats/common.hpp"
#include "formats/quantization_config.hpp"

namespace tonnage::formats {
namespace {

using detail::Codec;
using detail::divide_up;
using detail::Plane;
using detail::Quantised;
using detail::quote;
using detail::ScaleType;
using Method = Scheme::Method;

/// With more, one row's scales wouldn't fit a buffer.
constexpr std::size_t max_reordered_groups = 65536;
constexpr std::size_t max_reordered_columns = 16 * detail::mib;
constexpr std::size_t max_marker_bytes = 4096;

/// The shape of the scales that a form gives a weight.
Shape shape_of_scales(const Form& form, Shape shape) {
  std::size_t& rows = shape[shape.size() - 2];
  rows = form.rows == 0 ? 1 : divide_up(rows, form.rows);
  shape.back() = form.columns == 0 ? 1 : divide_up(shape.back(), form.columns);
  if (form.is_tiled) {
    rows = detail::round_up(rows, detail::scale_tile_rows);
    shape.back() = detail::round_up(shape.back(), detail::scale_tile_groups);
  }
  return shape;
}

bool scales_fit(const Form& form, const Shape& shape, const TensorInfo& scales) {
  const Shape wanted = shape_of_scales(form, shape);
  const auto long_axes = [](Shape lengths) { return std::erase(lengths, 1), lengths; };
  const bool is_vector = scales.shape.size() < shape.size() && wanted.back() == 1;
  return scales.shape == wanted || (is_vector && long_axes(scales.shape) == long_axes(wanted)) ||
         (form.rows == 0 && form.columns == 0 && count_in(scales) == 1) ||
         (shape.size() == 2 && scales.shape == Shape{wanted[0], 1, wanted[1], 1});  // ModelOpt's.
}

bool fits_tiles(Form form, const Shape& shape, const TensorInfo& scales) {
  form.is_tiled = true;
  return scales_fit(form, shape, scales);
}

class ScaledFinder {
 public:
  ScaledFinder(WeightParts& parts, const Scheme& scheme)
      : parts_(parts),
        scheme_(scheme),
        codes_(*parts.current),
        stem_(stem_of(codes_.name)),
        leaf_(leaf_of(codes_.name)),
        is_packed_(leaf_ == "weight_packed" || (scheme.method == Method::compressed_tensors &&
                                                leaf_.ends_with("_proj_packed"))),
        name_(codes_.name.substr(0, is_packed_ ? codes_.name.rfind('_') : std::string::npos)),
        marker_(leaf_ == "weight" ? parts.find(stem_ + "comfy_quant") : nullptr) {}

  std::optional<FoundWeight> find() {
    const bool is_matrix = codes_.shape.size() >= 2;
    const bool is_bytes = is_matrix && codes_.encoding().name == "uint8";
    if (is_packed_) {
      return is_bytes ? fp4(parts_.need(name_ + "_scale")) : packed_integers();
    }
    if (is_bytes && leaf_.ends_with("_blocks") && codes_.shape.size() > 2 &&
        codes_.shape.back() == 16) {
      return gpt_oss_mxfp4();
    }
    if (!is_matrix || element_size(codes_.dtype) != 1 || codes_.dtype == DType::bool_ ||
        is_part_of_another()) {
      return std::nullopt;
    }
    const TensorInfo* const scales = find_scales();
    if (scales == nullptr) {
      if (must_have_scales()) {
        static_cast<void>(declared_forms());  // An obstacle is the better cause.
        parts_.refuse(
            "is quantised, but its scales are missing, or have a name that Tonnage doesn't know; "
            "is the whole checkpoint here?");
      }
      return std::nullopt;
    }
    // transformers takes the int8 of an fp8 model for pairs of fp4.
    const bool is_pairs = is_bytes || codes_.encoding().name == "F4" ||
                          (codes_.dtype == DType::int8 && scheme_.method == Method::fp8);
    return is_pairs ? fp4(*scales) : bytes(*scales);
  }

 private:
  std::string module() const {
    return name_.ends_with(".weight") ? stem_.substr(0, stem_.size() - 1) : name_;
  }

  /// Scales and zero points are matrices of bytes too.
  bool is_part_of_another() const {
    return has_form(leaf_, "@(*scale*|*_zero_point)") && !leaf_.ends_with("_proj");
  }

  const TensorInfo* find_scales() const {
    std::vector<std::string> names{name_ + "_scale_inv", name_ + "_scale"};
    if (leaf_ == "weight") {
      names.insert(names.end(), {stem_ + "scale_weight", stem_ + "qscale_weight"});
    }
    if (leaf_ == "weight" && scheme_.method == Method::fp8) {
      names.push_back(stem_ + "scale");
    }
    if (const TensorInfo* const of_all = parts_.find(name_ + "_weight_scale");
        of_all != nullptr && count_in(*of_all) == 1) {
      return of_all;  // ModelOpt's other scales of stacked experts lie transposed.
    }
    for (const std::string& name : names) {
      if (const TensorInfo* const scales = parts_.find(name)) {
        return scales;
      }
    }
    return nullptr;
  }

  bool must_have_scales() const {
    if (scheme_.method == Method::comfy) {  // Its other weights may be merely cast to fp8.
      return marker_ != nullptr || (leaf_ == "weight" && !scheme_.forms_for(module()).empty());
    }
    const bool is_float = detail::is_real_float(codes_.dtype) || !codes_.encoding().is_plain;
    return scheme_.method != Method::none &&
           (leaf_ == "weight" || leaf_.ends_with("_proj") || (is_float && !scheme_.is_own));
  }

  std::vector<Form> declared_forms() const {
    std::vector<Form> forms = scheme_.forms_for(module());
    if (marker_ != nullptr) {
      if (marker_->dtype != DType::uint8 || marker_->nbytes > max_marker_bytes) {
        parts_.refuse_part(*marker_, "the bytes of a short JSON object");
      }
      const std::vector own{naming("tensor " + quote(marker_->name),
                                   [&] { return parse_comfy_marker(parts_.read(*marker_)); })};
      if (!forms.empty() && forms != own) {
        parts_.refuse(
            fmt::format("has one format in {}, and another in the metadata", quote(marker_->name)));
      }
      parts_.use(*marker_);
      forms = own;
    }
    for (const Form& form : forms) {
      if (!form.obstacle.empty()) {
        parts_.refuse(
            fmt::format("is quantised with {}, which Tonnage can't decode", form.obstacle));
      }
    }
    return forms;
  }

  /// With no word on a weight, only scales that can't be mistaken are taken.
  std::vector<Form> undeclared_forms(const Shape& shape, const TensorInfo& scales, bool is_float,
                                     std::size_t bits) const {
    if (bits == 8 && !is_packed_) {
      const bool has_zeros = parts_.find(name_ + "_zero_point") != nullptr;
      return {{.is_float = is_float, .is_symmetric = !has_zeros},
              {.is_float = is_float, .rows = 1, .is_symmetric = !has_zeros}};
    }
    if (!is_float) {
      parts_.refuse(
          fmt::format("has integers of {} bits, which no config.json beside it declares", bits));
    }
    const bool is_nvfp4 = scales.dtype == DType::float8_e4m3fn;
    if (leaf_ == "weight" && is_nvfp4 && fits_tiles(Form::nvfp4(), shape, scales)) {
      parts_.refuse(
          "is NVFP4, but neither a config nor a marker says whether in ModelOpt's layout or in "
          "ComfyUI's");
    }
    return {is_nvfp4 ? Form::nvfp4() : Form::mx(4)};
  }

  /// The one of the module's declared `forms` that its tensors fit.
  Form choose_form(std::vector<Form> forms, const Shape& shape, const TensorInfo& scales,
                   bool is_float, std::size_t bits) const {
    const bool is_declared = !forms.empty();
    if (!is_declared) {
      forms = undeclared_forms(shape, scales, is_float, bits);
    } else if (scheme_.method == Method::comfy && forms[0].columns == 0) {
      forms.push_back({.is_float = forms[0].is_float, .rows = 1});
    } else if (scheme_.method == Method::fp8 && scales.name.ends_with(".weight_scale") &&
               count_in(scales) == 1) {
      forms = {Form()};  // transformers' embeddings have one scale, whatever the blocks.
    }
    const Form first = forms[0];
    // Integers of fewer bits may each have a byte.
    const bool is_unpacked = !is_float && !is_packed_;
    std::erase_if(forms, [&](const Form& form) {
      return form.is_float != is_float || (form.bits != bits && !is_unpacked);
    });
    if (forms.empty()) {
      parts_.refuse(fmt::format("is {} of the shape {}, but its config declares {} of {} bits",
                                codes_.encoding().name, codes_.shape,
                                first.is_float ? "floats" : "integers", first.bits));
    }
    const Shape wanted = shape_of_scales(forms.back(), shape);
    std::erase_if(forms, [&](const Form& form) { return !scales_fit(form, shape, scales); });
    if (forms.empty()) {
      parts_.refuse_part(
          scales, is_declared || bits != 8
                      ? fmt::format("of the shape {}", wanted)
                      : "a scale for all or for each row, as no config.json declares blocks");
    }
    const auto cells = [&](const Form& form) {
      return std::pair(cell_size(form.rows, shape[shape.size() - 2]),
                       cell_size(form.columns, shape.back()));
    };
    if (std::ranges::any_of(forms,
                            [&](const Form& form) { return cells(form) != cells(forms[0]); })) {
      parts_.refuse("has scales that fit two of the config's groups");
    }
    const bool has_zeros = parts_.find(name_ + "_zero_point") != nullptr;
    const auto likely = std::ranges::find(forms, !has_zeros, &Form::is_symmetric);
    return likely != forms.end() ? *likely : forms[0];
  }

  /// Makes all of a weight but its codes, its zero points and its second scale.
  Quantised with_scales(Codec codec, const Shape& shape, const TensorInfo& scales,
                        const Form& form) {
    const std::size_t rows = shape[shape.size() - 2];
    matrices_ = detail::element_count({shape.begin(), shape.end() - 2}, DType::uint8).value();
    const std::uint32_t cell_columns = cell_size(form.columns, shape.back());
    if (cell_columns % 8 != 0 || (form.is_tiled && shape.size() != 2)) {
      parts_.refuse(fmt::format("has blocks of {} x {}, which Tonnage can't decode in the shape {}",
                                form.rows, form.columns, shape));
    }
    // fbgemm's experts have a scale for each column, which a square would hide.
    if (shape.size() > 2 && scheme_.method == Method::fbgemm_fp8) {
      parts_.refuse("is a stack of experts in fbgemm_fp8, which Tonnage can't decode");
    }
    Quantised weight{.rows = matrices_ * rows,
                     .columns = shape.back(),
                     .codec = codec,
                     .scale_type = scale_type_in(form, scales),
                     .has_tiled_scales = form.is_tiled};
    if (form.is_tiled) {
      constexpr std::uint32_t groups = detail::scale_tile_groups;
      weight.scales =
          parts_.take(scales, shape_of_scales(form, shape).back() / groups,
                      std::size_t{detail::scale_tile_rows} * groups, detail::scale_tile_rows,
                      groups * static_cast<std::uint32_t>(form.columns));
      return weight;
    }
    const std::size_t cell_rows = count_in(scales) == 1                ? 0
                                  : form.rows == 0 || form.rows > rows ? rows
                                                                       : form.rows;
    has_cut_blocks_ = matrices_ > 1 && cell_rows != 0 && rows % cell_rows != 0;
    weight.scales =
        parts_.take(scales, shape_of_scales(form, shape).back(), element_size(scales.dtype),
                    cell_size(cell_rows, weight.rows), cell_columns);
    return weight;
  }

  ScaleType scale_type_in(const Form& form, const TensorInfo& scales) const {
    if (form.is_tiled) {  // Its scales may be stored as any type of one byte.
      if (element_size(scales.dtype) != 1) {
        parts_.refuse_part(scales, "of one byte each");
      }
      return form.bytes_are_exponents ? ScaleType::e8m0 : ScaleType::e4m3;
    }
    return form.bytes_are_exponents && scales.encoding().name == "uint8"
               ? ScaleType::e8m0
               : scale_type_of(parts_, scales);
  }

  /// Null if there are none, or if they are only the zeros that an old tool wrote.
  const TensorInfo* zero_points(const Form& form) {
    const std::string name = name_ + "_zero_point";
    if (!form.is_symmetric && !form.is_float) {
      return &parts_.need(name);
    }
    if (const TensorInfo* const zeros = parts_.find(name)) {
      if (!parts_.holds_only(*zeros, 0)) {
        parts_.refuse(
            fmt::format("has no zero points by its config, but {} holds some", quote(name)));
      }
      parts_.use(*zeros);
    }
    return nullptr;
  }

  void take_order(Quantised& weight, const Form& form) {
    const std::string name = name_ + "_g_idx";
    const TensorInfo* const order = form.is_reordered ? &parts_.need(name) : parts_.find(name);
    if (order != nullptr && parts_.holds_only(*order, -1)) {  // It was never filled in.
      parts_.use(*order);
    } else if (order != nullptr) {
      reorder_groups(parts_, weight, *order, weight.scales.columns_for(weight.columns));
    }
    if (weight.groups.cell_bytes != 0 && (weight.codec != Codec::uint4 || form.rows != 1)) {
      parts_.refuse(
          fmt::format("has its groups reordered by {}, which Tonnage decodes only for "
                      "packed integers of 4 bits",
                      quote(name)));
    }
  }

  /// ComfyUI pads a weight, and only its marker or its bias tells by how much.
  Shape without_padding(const Shape& shape, const Form& form) const {
    const TensorInfo* const bias = parts_.find(stem_ + "bias");
    Shape cut = form.shape.empty() ? shape : form.shape;
    if (form.is_tiled && form.shape.empty() && bias != nullptr && bias->shape.size() == 1) {
      cut[0] = bias->shape[0];
    }
    const auto pads_to = [&](std::size_t length, std::size_t padded) {
      return length == padded ||
             (form.is_tiled && detail::round_up(length, form.columns) == padded);
    };
    if (!std::ranges::equal(cut, shape, pads_to)) {
      parts_.refuse(
          fmt::format("holds the shape {}, but its marker or its bias says {}", shape, cut));
    }
    return cut;
  }

  FoundWeight finish(Quantised weight, const Shape& stored, const Form& form) {
    take_order(weight, form);
    const Shape shape = without_padding(stored, form);
    if (shape != stored) {
      weight.rows = shape[0];
      weight.columns = shape[1];
    }
    if (has_cut_blocks_ || has_second_scales_) {
      separate_matrices(weight, matrices_, has_second_scales_);
    }
    return {name_, parts_.number_of(codes_), Layout::row_major(shape), weight};
  }

  /// fp8 or integers, with a scale for the tensor, or for each row, group or block.
  FoundWeight bytes(const TensorInfo& scales) {
    if (codes_.dtype == DType::uint8) {
      parts_.refuse(
          fmt::format("holds {} with scales, which Tonnage can't decode", codes_.encoding().name));
    }
    const bool is_float = codes_.dtype != DType::int8;
    const Form form = choose_form(declared_forms(), codes_.shape, scales, is_float, 8);
    Quantised weight = with_scales(!is_float                            ? Codec::int8
                                   : codes_.dtype == DType::float8_e5m2 ? Codec::e5m2
                                                                        : Codec::e4m3,
                                   codes_.shape, scales, form);
    weight.codes = parts_.take(codes_, weight.columns, 1, 1, 1);
    weight.zero = is_float ? 0 : 128;
    if (const TensorInfo* const zeros = zero_points(form)) {
      if (zeros->dtype != DType::int8 || zeros->shape != scales.shape) {
        parts_.refuse_part(*zeros, fmt::format("int8 of the shape {}", scales.shape));
      }
      weight.zeros = parts_.take(*zeros, weight.scales.columns_for(weight.columns), 1,
                                 weight.scales.cell_rows, weight.scales.cell_columns);
    }
    return finish(weight, codes_.shape, form);
  }

  void refuse_if_rearranged(const Shape& shape, const TensorInfo& scales, const Form& form) const {
    const TensorInfo* const bias = parts_.find(stem_ + "bias");
    if (fits_tiles(form, shape, scales) || (bias != nullptr && count_in(*bias) != shape[0])) {
      parts_.refuse(
          "is NVFP4 that ModelOpt may have swizzled or padded, which it doesn't record; export the "
          "model without those options");
    }
  }

  /// NVFP4 and MXFP4, two numbers to a byte.
  FoundWeight fp4(const TensorInfo& scales) {
    Shape shape = codes_.shape;
    shape.back() *= 2;
    const Form form = choose_form(declared_forms(), shape, scales, true, 4);
    if (shape.back() % 8 != 0 ||
        (!codes_.encoding().is_plain && shape != codes_.shape_of_numbers())) {
      parts_.refuse(fmt::format("has rows of {} numbers, which are no whole groups", shape.back()));
    }
    if (scheme_.may_be_rearranged && form.has_second_scale) {
      refuse_if_rearranged(shape, scales, form);
    }
    Quantised weight =
        with_scales(form.is_tiled ? Codec::table4 : Codec::e2m1, shape, scales, form);
    weight.codes = form.is_tiled ? parts_.take(codes_, weight.columns / 2, 1, 1, 2)
                                 : parts_.take(codes_, weight.columns / 8, 4, 1, 8);
    weight.divides = is_packed_;
    weight.has_negative_zero = weight.divides || form.is_tiled || !form.has_second_scale;
    if (form.has_second_scale) {
      const TensorInfo& second =
          parts_.need(name_ + (weight.divides ? "_global_scale" : "_scale_2"));
      has_second_scales_ = matrices_ > 1 && count_in(second) == matrices_;
      weight.second_scales = parts_.take_floats(second, has_second_scales_ ? matrices_ : 1);
      weight.second_scales.cell_bytes = sizeof(float);
    }
    zero_points(form);
    return finish(weight, shape, form);
  }

  /// gpt-oss stores each expert as [out, in], and computes with [in, out].
  FoundWeight gpt_oss_mxfp4() {
    name_.resize(name_.rfind("_blocks"));
    const TensorInfo& scales = parts_.need(name_ + "_scales");
    Shape shape(codes_.shape.begin(), codes_.shape.end() - 1);
    if (scales.dtype != DType::uint8 || scales.shape != shape) {
      parts_.refuse_part(scales, fmt::format("uint8 of the shape {}", shape));
    }
    shape.back() *= 32;
    const Form form = Form::mx(4);
    Quantised weight = with_scales(Codec::e2m1, shape, scales, form);
    weight.codes = parts_.take(codes_, weight.columns / 8, 4, 1, 8);
    FoundWeight found = finish(weight, shape, form);
    found.transpose();
    return found;
  }

  /// A stack of experts may lack the tensor that states it, and then has rows of whole words.
  Shape unpacked_shape(const std::vector<Form>& forms) {
    Shape shape = codes_.shape;
    if (shape.size() < 2) {
      parts_.refuse_part(codes_, "a matrix of int32");
    }
    if (shape.size() > 2 && parts_.find(name_ + "_shape") == nullptr && !forms.empty() &&
        std::cmp_equal(std::ranges::count(forms, forms[0].bits, &Form::bits), forms.size())) {
      shape.back() *= 32 / forms[0].bits;
      return shape;
    }
    const TensorInfo& stated = parts_.need(name_ + "_shape");
    const std::size_t width = element_size(stated.dtype);
    if ((stated.dtype != DType::int64 && stated.dtype != DType::int32) ||
        stated.shape != Shape{shape.size()}) {
      parts_.refuse_part(stated, "an integer for each axis");
    }
    parts_.take(stated, shape.size(), width, 1, 1);
    const std::string lengths = parts_.read(stated);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = 0;
      std::memcpy(&shape[axis], &lengths[axis * width], width);
    }
    return shape;
  }

  FoundWeight packed_integers() {
    const std::vector<Form> forms = declared_forms();
    const Shape shape = unpacked_shape(forms);
    const auto words_for = [&](std::size_t bits) {
      Shape words = shape;
      words.back() = divide_up(std::min(shape.back(), SIZE_MAX / 16) * bits, 32);
      return words;
    };
    const auto is_packed_in = [&](std::size_t bits) { return codes_.shape == words_for(bits); };
    // In a short row, several sizes take as many words.
    const auto declared = std::ranges::find_if(
        forms, [&](const Form& form) { return !form.is_float && is_packed_in(form.bits); });
    const std::size_t bits = declared != forms.end() ? declared->bits : is_packed_in(4) ? 4 : 8;
    if (bits != 4 && bits != 8) {
      parts_.refuse(fmt::format("has packed weights of {} bits, which Tonnage can't decode", bits));
    }
    const auto per_word = static_cast<std::uint32_t>(32 / bits);
    const Plane words = parts_.take_matrix(codes_, DType::int32, words_for(bits), 1, 8);
    const TensorInfo& scales = parts_.need(name_ + "_scale");
    const Form form = choose_form(forms, shape, scales, false, bits);
    Quantised weight = with_scales(bits == 4 ? Codec::uint4 : Codec::uint8, shape, scales, form);
    weight.codes = bits == 4 ? words : parts_.take(codes_, words.row_stride, 1, 1, 1);
    weight.zero = bits == 4 ? 8.0F : 128.0F;
    if (const TensorInfo* const zeros = zero_points(form)) {
      if (form.rows != 1 || shape.size() != 2) {
        parts_.refuse(
            "is packed with zero points, which Tonnage decodes only for a matrix, by row or by "
            "group");
      }
      weight.zeros = parts_.take_matrix(
          *zeros, DType::int32,
          {divide_up(shape[0], per_word), weight.scales.columns_for(weight.columns)}, per_word,
          weight.scales.cell_columns);
    }
    return finish(weight, shape, form);
  }

  WeightParts& parts_;
  const Scheme& scheme_;
  const TensorInfo& codes_;
  std::string stem_;
  std::string leaf_;
  /// Whether the codes are packed as compressed-tensors packs them.
  bool is_packed_;
  /// The decoded weight's name.
  std::string name_;
  const TensorInfo* marker_;
  std::size_t matrices_ = 1;
  // Either makes each matrix of a stack start its cells anew.
  bool has_cut_blocks_ = false;
  bool has_second_scales_ = false;
};

}  // namespace

std::optional<FoundWeight> find_scaled_weight(WeightParts& parts, const Scheme& scheme) {
  return ScaledFinder(parts, scheme).find();
}

ScaleType scale_type_of(const WeightParts& parts, const TensorInfo& scales) {
  static const std::map<std::string_view, ScaleType> types{{"float32", ScaleType::float32},
                                                           {"float16", ScaleType::float16},
                                                           {"bfloat16", ScaleType::bfloat16},
                                                           {"float8_e4m3fn", ScaleType::e4m3},
                                                           {"F8_E8M0", ScaleType::e8m0}};
  if (!types.contains(scales.encoding().name)) {
    parts.refuse_part(scales, "a float of up to 32 bits");
  }
  return types.at(scales.encoding().name);
}

std::uint32_t cell_size(std::size_t numbers, std::size_t length) {
  return numbers == 0 || numbers >= length ? Plane::all : static_cast<std::uint32_t>(numbers);
}

void reorder_groups(WeightParts& parts, Quantised& weight, const TensorInfo& groups,
                    std::size_t count) {
  weight.groups = parts.take_matrix(groups, DType::int32, {weight.columns}, Plane::all, 1);
  if (weight.columns > max_reordered_columns) {
    parts.refuse(fmt::format("has over {} columns in groups", max_reordered_columns));
  }
  const std::string bytes = parts.read(groups);
  bool is_in_order = weight.scales.columns_for(weight.columns) == count;
  for (std::size_t column = 0; column < weight.columns; ++column) {
    std::int32_t group = 0;
    std::memcpy(&group, &bytes[column * sizeof(group)], sizeof(group));
    if (group < 0 || std::cmp_greater_equal(group, count)) {
      parts.refuse(fmt::format("has scales for {} groups, but {} names group {}", count,
                               quote(groups.name), group));
    }
    is_in_order &= std::cmp_equal(group, column / weight.scales.cell_columns);
  }
  if (is_in_order) {
    weight.groups = {};
    return;
  }
  if (count > max_reordered_groups) {
    parts.refuse(fmt::format("has over {} groups that are reordered", max_reordered_groups));
  }
  for (Plane* const plane : {&weight.scales, &weight.zeros}) {
    plane->cell_columns = Plane::all;
    plane->group_count = static_cast<std::uint32_t>(count);
  }
}

}  // namespace tonnage::formats
