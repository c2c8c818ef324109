#include "formats/safetensors_header.hpp"

#include <fmt/format.h>

#include <optional>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>
#include <utility>

#include "formats/common.hpp"
#include "formats/json.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;

class HeaderReader final : public JsonReader {
 public:
  explicit HeaderReader(const std::function<void(HeaderEntry)>& take)
      : JsonReader("the header"), take_(take) {}

  Listing finish() {
    finish_entry();
    return std::move(listing_);
  }

  bool key(std::string& text) override {
    if (depth() == 1) {
      require_new_name(text);
      finish_entry();
      name_ = text;  // A move would make the parser allocate anew.
      is_metadata_ = name_ == metadata_key;
    } else if (depth() == 2) {
      const std::string_view field = field_ = text;
      field_place_ = field == "shape" || field == "data_offsets" ? Place::list
                     : field == "dtype"                          ? Place::dtype
                                                                 : Place::ignored;
    }
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    if (place() == Place::tensor) {
      in_entry_ = true;
    } else if (place() == Place::metadata) {
      listing_.has_metadata = true;
    } else if (place() != Place::root) {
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

  bool string(std::string& text) override {
    if (place() == Place::dtype) {
      set_once(dtype_, std::move(text));
    } else if (place() != Place::metadata_value) {
      other_value();
    } else if (!listing_.metadata.try_emplace(field_, std::move(text)).second) {
      throw FormatError(fmt::format("the metadata has the key {} twice", quote(field_)));
    }
    return true;
  }

  bool number_unsigned(number_unsigned_t value) override {
    if (place() != Place::list_item) {
      return other_value();
    }
    std::vector<std::size_t>& numbers = required(list(), field_);
    if (numbers.size() == max_axes) {
      throw FormatError(fmt::format("tensor {}: {} has more than {} numbers", quote(name_),
                                    quote(field_), max_axes));
    }
    numbers.reserve(4);
    numbers.push_back(value);
    return true;
  }

  bool null() override { return place() == Place::metadata || other_value(); }
  bool boolean(bool /*value*/) override { return other_value(); }
  bool number_integer(number_integer_t /*value*/) override { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return other_value();
  }

 private:
  /// What the next value stands for.
  enum class Place { root, metadata, metadata_value, tensor, dtype, list, list_item, ignored };

  Place place() const {
    if (depth() == 0) {
      return Place::root;
    }
    if (is_metadata_) {
      return depth() == 1 ? Place::metadata : Place::metadata_value;
    }
    if (depth() == 1) {
      return Place::tensor;
    }
    return field_place_ == Place::list && depth() > 2 ? Place::list_item : field_place_;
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
    return std::string_view(field_) == "shape" ? shape_ : data_offsets_;
  }

  void finish_entry() {
    if (std::exchange(in_entry_, false)) {
      take_({name_, required(dtype_, "dtype"), std::move(required(shape_, "shape")),
             std::move(required(data_offsets_, "data_offsets"))});
      dtype_.reset();
      shape_ = data_offsets_ = std::nullopt;
    }
  }

  template <class T>
  T& required(std::optional<T>& field, std::string_view key) const {
    if (!field) {
      throw FormatError(fmt::format("tensor {} has no \"{}\"", quote(name_), key));
    }
    return *field;
  }

  template <class T>
  void set_once(std::optional<T>& field, T value) const {
    if (field) {
      throw FormatError(fmt::format("tensor {} has {} twice", quote(name_), quote(field_)));
    }
    field = std::move(value);
  }

  const std::function<void(HeaderEntry)>& take_;
  Listing listing_;
  std::string name_;   // The latest key of the outer object.
  std::string field_;  // The latest key one level in.
  Place field_place_ = Place::ignored;
  bool is_metadata_ = false;
  bool in_entry_ = false;
  std::optional<std::string> dtype_;
  std::optional<std::vector<std::size_t>> shape_;
  std::optional<std::vector<std::size_t>> data_offsets_;
};

}  // namespace

Listing parse_header(const io::Source& file, std::uint64_t offset, std::size_t bytes,
                     const std::function<void(HeaderEntry)>& take) {
  HeaderReader reader(take);
  // The parser would skip a byte order mark, which the format doesn't allow.
  if (bytes != 0 && file.read_text(offset, 1) == "\xEF") {
    reader.refuse_syntax(0);
  }
  reader.read(file, offset, bytes);
  return reader.finish();
}

}  // namespace tonnage::formats
