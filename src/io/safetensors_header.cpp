#include "io/safetensors_header.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <tonnage/error.hpp>
#include <unordered_set>

#include "core/text.hpp"

namespace tonnage::io {
namespace {

using detail::quote;
using Json = nlohmann::json;

constexpr std::size_t max_depth = 64;
constexpr std::size_t max_axes = 64;
constexpr std::string_view metadata_key = "__metadata__";

[[noreturn]] void refuse_syntax(std::size_t position) {
  throw FormatError(
      fmt::format("the header is not valid JSON in UTF-8, from about its byte {}", position));
}

/// Takes the parser's events. A tree would keep only the last of two equal keys, and would cost
/// many times the text's size.
class HeaderReader final : public nlohmann::json_sax<Json> {
 public:
  Header take() { return std::move(header_); }

  bool key(std::string& text) override {
    if (depth_ == 1) {
      name_ = std::move(text);
      if (!names_.insert(name_).second) {
        throw FormatError(fmt::format("the header has the name {} twice", quote(name_)));
      }
    } else if (depth_ == 2) {
      field_ = std::move(text);
    }
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    if (place() == Place::tensor) {
      header_.entries.push_back({name_});
    } else if (place() != Place::root && place() != Place::metadata) {
      other_value();
    }
    return descend();
  }

  bool start_array(std::size_t /*size*/) override {
    if (place() == Place::list) {
      set_once(list(), {});
    } else {
      other_value();
    }
    return descend();
  }

  bool end_object() override { return ascend(); }
  bool end_array() override { return ascend(); }

  bool string(std::string& text) override {
    if (place() == Place::dtype) {
      set_once(header_.entries.back().dtype, std::move(text));
    } else if (place() != Place::metadata_value) {
      other_value();
    } else if (!header_.metadata.emplace(field_, std::move(text)).second) {
      throw FormatError(fmt::format("the metadata has the key {} twice", quote(field_)));
    }
    return true;
  }

  bool number_unsigned(Json::number_unsigned_t value) override {
    if (place() != Place::list_item) {
      return other_value();
    }
    if (list()->size() == max_axes) {
      throw FormatError(fmt::format("tensor {}: {} has more than {} numbers", quote(name_),
                                    quote(field_), max_axes));
    }
    list()->push_back(value);
    return true;
  }

  bool null() override { return place() == Place::metadata || other_value(); }
  bool boolean(bool /*value*/) override { return other_value(); }
  bool number_integer(Json::number_integer_t /*value*/) override { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return other_value();
  }
  bool binary(Json::binary_t& /*value*/) override { return other_value(); }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    // The parser's own message quotes the input, which may be huge or not text at all.
    refuse_syntax(position);
  }

 private:
  /// What the next value stands for.
  enum class Place { root, metadata, metadata_value, tensor, dtype, list, list_item, ignored };

  Place place() const {
    if (depth_ == 0) {
      return Place::root;
    }
    if (name_ == metadata_key) {
      return depth_ == 1 ? Place::metadata : Place::metadata_value;
    }
    if (depth_ == 1) {
      return Place::tensor;
    }
    if (field_ == "shape" || field_ == "data_offsets") {
      return depth_ == 2 ? Place::list : Place::list_item;
    }
    return field_ == "dtype" ? Place::dtype : Place::ignored;
  }

  /// A value that its place has no use for. Only fields that we don't know may hold one.
  bool other_value() const {
    switch (place()) {
      case Place::ignored:
        return true;
      case Place::root:
        throw FormatError("the header is not a JSON object");
      case Place::metadata:
        throw FormatError("the metadata is not a JSON object");
      case Place::metadata_value:
        throw FormatError(fmt::format("the metadata's {} is not a string", quote(field_)));
      case Place::tensor:
        throw FormatError(fmt::format("tensor {} is not a JSON object", quote(name_)));
      case Place::dtype:
        throw FormatError(fmt::format("tensor {}: \"dtype\" is not a string", quote(name_)));
      default:
        throw FormatError(
            fmt::format("tensor {}: {} is not a list of whole numbers from 0 to 2^64 - 1",
                        quote(name_), quote(field_)));
    }
  }

  std::optional<std::vector<std::size_t>>& list() {
    HeaderEntry& entry = header_.entries.back();
    return field_ == "shape" ? entry.shape : entry.data_offsets;
  }

  template <class T>
  void set_once(std::optional<T>& field, T value) const {
    if (field) {
      throw FormatError(fmt::format("tensor {} has {} twice", quote(name_), quote(field_)));
    }
    field = std::move(value);
  }

  bool descend() {
    if (++depth_ > max_depth) {
      throw FormatError(fmt::format("the header is nested more than {} deep", max_depth));
    }
    return true;
  }

  bool ascend() {
    --depth_;
    return true;
  }

  Header header_;
  std::unordered_set<std::string> names_;
  std::size_t depth_ = 0;
  std::string name_;   // The latest key of the outer object.
  std::string field_;  // The latest key one level in.
};

}  // namespace

Header parse_header(std::string_view json) {
  // The parser would skip a byte order mark and stop at a NUL, and the format allows neither.
  const std::size_t stray = json.starts_with("\xEF") ? 0 : json.find('\0');
  if (stray != std::string_view::npos) {
    refuse_syntax(stray);
  }
  HeaderReader reader;
  Json::sax_parse(json, &reader);
  return reader.take();
}

}  // namespace tonnage::io
