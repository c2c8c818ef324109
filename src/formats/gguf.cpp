#include "formats/gguf.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"
#include "formats/cursor.hpp"
#include "formats/json.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;

constexpr std::uint32_t string_type = 8;
constexpr std::uint32_t array_type = 9;
constexpr std::size_t max_gguf_items = 1'000'000;
constexpr std::size_t max_array_depth = 16;

template <class Number>
std::string json_number(Cursor& cursor) {
  const auto value = cursor.number<Number>();
  if constexpr (std::is_floating_point_v<Number>) {
    if (!std::isfinite(value)) {  // As Python writes them.
      return std::isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity";
    }
    return nlohmann::json(value).dump();
  } else {
    return fmt::to_string(+value);
  }
}

struct ValueType {
  std::string_view name;
  /// The least that a value takes.
  std::size_t bytes;
  std::string (*read)(Cursor&);
};

/// By GGUF's number for a type of metadata.
constexpr std::array<ValueType, 13> value_types{{
    {"uint8", 1, json_number<std::uint8_t>},
    {"int8", 1, json_number<std::int8_t>},
    {"uint16", 2, json_number<std::uint16_t>},
    {"int16", 2, json_number<std::int16_t>},
    {"uint32", 4, json_number<std::uint32_t>},
    {"int32", 4, json_number<std::int32_t>},
    {"float32", 4, json_number<float>},
    {"bool", 1, [](Cursor& cursor) { return fmt::to_string(cursor.number<char>() != 0); }},
    {"string", 8, nullptr},
    {"array", 12, nullptr},
    {"uint64", 8, json_number<std::uint64_t>},
    {"int64", 8, json_number<std::int64_t>},
    {"float64", 8, json_number<double>},
}};

/// Nothing if there is no such key.
std::optional<std::size_t> whole_number(const Listing& listing, const std::string& key) {
  if (!listing.metadata_types.contains(key)) {
    return std::nullopt;
  }
  const std::string& text = listing.metadata.at(key);
  const std::optional<std::size_t> value = detail::to_number(text);
  if (!value) {
    throw FormatError(fmt::format("{} is {}, and no whole number", key, quote(text)));
  }
  return value;
}

class GgufReader {
 public:
  explicit GgufReader(const io::Source& file) : file_(file), cursor_(file, "the header") {}

  Listing read() && {
    read_version();
    const std::size_t tensors = take_count(24, "tensors", max_gguf_items);
    const std::size_t keys = take_count(13, "keys of metadata", max_gguf_items);
    for (std::size_t key = 0; key < keys; ++key) {
      read_metadata();
    }
    for (std::size_t tensor = 0; tensor < tensors; ++tensor) {
      read_tensor();
    }
    place_tensors();
    return std::move(listing_);
  }

 private:
  void read_version() {
    if (const std::string start = first_bytes(file_);
        !start.starts_with(gguf_magic) && !gguf_magic.starts_with(start)) {
      refuse_other_format(start, "a GGUF file");
      throw FormatError("this doesn't start as a GGUF file does");
    }
    cursor_.take(gguf_magic.size());
    const auto version = cursor_.number<std::uint32_t>();
    if (version == 2U << 24 || version == 3U << 24) {
      throw FormatError("this GGUF file is big-endian; convert it with gguf-convert-endian first");
    }
    if (version != 2 && version != 3) {
      throw FormatError(
          fmt::format("this is version {} of GGUF, and only 2 and 3 are known", version));
    }
  }

  /// Reads the number of some items, each of which takes at least `bytes` of the header.
  std::size_t take_count(std::size_t bytes, std::string_view items, std::size_t limit = SIZE_MAX) {
    const auto count = cursor_.number<std::uint64_t>();
    if (count > cursor_.bytes_left() / bytes) {
      throw FormatError(fmt::format(
          "the header claims {} {}, more than the file's {} bytes can hold; is the download "
          "complete?",
          count, items, file_.size()));
    }
    if (count > limit) {
      throw FormatError(
          fmt::format("the header claims {} {}, over the limit of {}", count, items, limit));
    }
    check_length(cursor_.offset() + count * bytes);
    return count;
  }

  static void check_length(std::uint64_t bytes) {
    if (bytes > max_header_bytes) {
      throw FormatError("the header is over the limit of 100 MB");
    }
  }

  std::string take_string() {
    return std::string(cursor_.take(take_count(1, "bytes in a string")));
  }

  std::uint32_t take_type() {
    const auto type = cursor_.number<std::uint32_t>();
    if (type >= value_types.size()) {
      throw FormatError(fmt::format("the metadata has a value of the unknown type {}", type));
    }
    return type;
  }

  /// Appends a value as JSON, and returns its type's name.
  std::string take_json(std::uint32_t type, std::string& text, std::size_t depth) {
    check_length(text_bytes_ + text.size());
    if (type != array_type) {
      text += type == string_type ? json_string(as_utf8(take_string()))
                                  : value_types.at(type).read(cursor_);
      return std::string(value_types.at(type).name);
    }
    if (depth == max_array_depth) {
      throw FormatError(fmt::format("the metadata is nested more than {} deep", max_array_depth));
    }
    const std::uint32_t inner = take_type();
    const std::size_t count = take_count(value_types.at(inner).bytes, "items in an array");
    text += '[';
    for (std::size_t item = 0; item < count; ++item) {
      text += item == 0 ? "" : ",";
      take_json(inner, text, depth + 1);
    }
    text += ']';
    return fmt::format("{}[]", value_types.at(inner).name);
  }

  void read_metadata() {
    const std::string key = take_string();
    keys_.add(key);
    const std::uint32_t type = take_type();
    std::string& text = listing_.metadata[key];
    if (type == string_type) {
      text = as_utf8(take_string());
    }
    listing_.metadata_types[key] = type == string_type ? "string" : take_json(type, text, 0);
    text_bytes_ += text.size();
  }

  void read_tensor() {
    const std::string name = take_string();
    names_.add(name);
    const auto axes = cursor_.number<std::uint32_t>();
    if (axes > max_axes) {
      throw FormatError(fmt::format("tensor {} has more than {} axes", quote(name), max_axes));
    }
    Shape shape(axes);
    std::generate(shape.rbegin(), shape.rend(), [&] { return cursor_.number<std::uint64_t>(); });
    const auto type = cursor_.number<std::uint32_t>();
    const auto encoding =
        std::ranges::find(Encoding::all(), std::optional(type), &Encoding::gguf_type);
    if (encoding == Encoding::all().end()) {
      throw FormatError(fmt::format("tensor {} has the unknown type {}", quote(name), type));
    }
    if (const std::size_t row = shape.empty() ? 1 : shape.back();
        row % encoding->block_numbers != 0) {
      throw FormatError(fmt::format("tensor {} has rows of {} numbers, but {} has blocks of {}",
                                    quote(name), row, encoding->name, encoding->block_numbers));
    }
    listing_.tensors.push_back(describe_tensor(name, *encoding, shape));
    if (encoding->is_plain) {  // Blocks get their model's shape when they are decoded.
      listing_.tensors.back().shape = original_shape(listing_, listing_.tensors.back());
    }
    listing_.places.push_back({.offset = cursor_.number<std::uint64_t>()});
  }

  void place_tensors() {
    const std::size_t alignment = whole_number(listing_, "general.alignment").value_or(32);
    if (!std::has_single_bit(alignment) || alignment > UINT32_MAX) {
      throw FormatError(fmt::format("general.alignment is {}, and no power of two", alignment));
    }
    const std::uint64_t start = detail::round_up(cursor_.offset(), alignment);
    std::uint64_t total = 0;
    for (std::size_t at = 0; at < listing_.tensors.size(); ++at) {
      const TensorInfo& tensor = listing_.tensors[at];
      std::uint64_t& offset = listing_.places[at].offset;
      offset = start + std::min(offset, io::max_source_bytes);
      if (tensor.nbytes != 0 && offset + tensor.nbytes > file_.size()) {
        refuse_truncated("tensor " + quote(tensor.name), offset + tensor.nbytes, file_.size());
      }
      total += tensor.nbytes;
      if (total > file_.size()) {
        throw FormatError(fmt::format("tensor {} overlaps another", quote(tensor.name)));
      }
    }
  }

  const io::Source& file_;
  Cursor cursor_;
  Listing listing_;
  UniqueNames keys_;
  UniqueNames names_;
  std::size_t text_bytes_ = 0;
};

}  // namespace

Listing read_gguf(const io::Source& file) { return GgufReader(file).read(); }

Shape original_shape(const Listing& listing, const TensorInfo& tensor) {
  const auto stated = listing.metadata.find(std::string(original_shape_prefix) + tensor.name);
  if (stated == listing.metadata.end() || !listing.metadata_types.contains(stated->first)) {
    return tensor.shape_of_numbers();
  }
  const auto json = nlohmann::json::parse(stated->second.substr(0, 1000), nullptr, false);
  const bool is_shape = json.is_array() && !json.empty() && json.size() <= max_axes &&
                        std::ranges::all_of(json, &nlohmann::json::is_number_unsigned);
  const Shape shape = is_shape ? json.get<Shape>() : Shape();
  if (!is_shape || detail::element_count(shape, DType::float64) !=
                       detail::element_count(tensor.shape_of_numbers(), DType::float64)) {
    throw FormatError(fmt::format(
        "tensor {} has the shape {}, which can't be reshaped to the {} in {}", quote(tensor.name),
        tensor.shape_of_numbers(), quote(stated->second), quote(stated->first)));
  }
  return shape;
}

bool multiplies_weight(const Listing& listing, const TensorInfo& scale, const Shape& weight) {
  const auto architecture = listing.metadata.find("general.architecture");
  const bool is_gemmas_own = architecture != listing.metadata.end() &&
                             architecture->second.starts_with("gemma4") &&
                             scale.name.ends_with("ffn_down_exps.scale");
  const std::size_t count = scale.nbytes / element_size(scale.dtype);
  return !is_gemmas_own && (count == 1 || (weight.size() == 3 && count == weight[0]));
}

Split::Split(const Listing& listing)
    : number(whole_number(listing, "split.no").value_or(0)),
      count(std::max<std::size_t>(whole_number(listing, "split.count").value_or(1), 1)),
      tensors(whole_number(listing, "split.tensors.count")) {
  if (number >= count || count > UINT16_MAX) {
    throw FormatError(fmt::format("this claims to be split {} of {}", number + 1, count));
  }
}

std::vector<std::string> Split::names(const std::string& own) const {
  const auto ending = [&](std::size_t each) {
    return fmt::format("-{:05}-of-{:05}.gguf", each + 1, count);
  };
  if (!own.ends_with(ending(number))) {
    throw FormatError(fmt::format(
        "this is split {} of {}, and the others can't be found unless its name ends in {}",
        number + 1, count, quote(ending(number))));
  }
  std::vector<std::string> all;
  while (all.size() < count) {
    all.push_back(own.substr(0, own.size() - ending(number).size()) + ending(all.size()));
  }
  return all;
}

bool is_later_split(std::string_view name) {
  return has_form(name, "*-+([0-9])-of-+([0-9]).gguf") &&
         name.find("-00001-of-") == std::string_view::npos;
}

}  // namespace tonnage::formats
