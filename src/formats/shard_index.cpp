#include "formats/shard_index.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <climits>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"
#include "formats/json.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;

class IndexReader final : public JsonReader {
 public:
  IndexReader() : JsonReader("the index") {}

  ShardIndex take() {
    if (!has_map_) {
      throw FormatError("this JSON has no \"weight_map\" object, so it is not an index of shards");
    }
    return std::move(index_);
  }

  bool key(std::string& text) override {
    // Other readers would keep the last alone.
    if (depth() == 1 && text == "weight_map" && has_map_) {
      throw FormatError("the index has \"weight_map\" twice");
    }
    (depth() == 1 ? section_ : key_) = std::move(text);
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    has_map_ |= depth() == 1 && section_ == "weight_map";
    return other_value() && descend();
  }

  bool start_array(std::size_t /*size*/) override {
    other_value();
    if (depth() == 1) {
      section_.clear();  // Its items have no keys.
    }
    return descend();
  }

  bool string(std::string& text) override {
    if (!is_in("weight_map")) {
      return scalar(std::move(text));
    }
    require_new_name(key_);
    if (shard_ == nullptr || text != shard_text_) {
      shard_ = &index_.shards[path_within_folder(text)];
      shard_text_ = text;
    }
    shard_->push_back(key_);
    return true;
  }

  bool null() override { return other_value(); }
  bool boolean(bool value) override { return scalar(fmt::to_string(value)); }
  bool number_integer(number_integer_t value) override { return scalar(fmt::to_string(value)); }
  bool number_unsigned(number_unsigned_t value) override { return scalar(fmt::to_string(value)); }
  bool number_float(double /*value*/, const std::string& text) override { return scalar(text); }

 private:
  bool is_in(std::string_view section) const { return depth() == 2 && section_ == section; }

  bool scalar(std::string text) {
    if (is_in("metadata") && key_ != "total_size" && key_ != "total_parameters") {
      index_.metadata[key_] = std::move(text);
    }
    return other_value();
  }

  bool other_value() const {
    if (is_in("weight_map")) {
      throw FormatError(fmt::format("the shard of tensor {} is not a string", quote(key_)));
    }
    return true;
  }

  ShardIndex index_;
  bool has_map_ = false;
  std::vector<std::string>* shard_ = nullptr;  // The latest, and how the index spells it.
  std::string shard_text_;
  std::string section_;  // The latest key of the outer object.
  std::string key_;      // The latest key further in.
};

}  // namespace

std::string path_within_folder(const std::string& text) {
  if (text.empty() || text.size() >= PATH_MAX || text.find('\0') != std::string::npos) {
    throw FormatError(fmt::format("the shard {} is not a file's name", quote(text)));
  }
  const std::filesystem::path path = text;
  if (path.is_absolute() || std::count(path.begin(), path.end(), "..") != 0) {
    throw FormatError(fmt::format("the shard {} lies outside the index's folder", quote(text)));
  }
  return path.lexically_normal();
}

ShardIndex read_index(const io::Source& file) {
  return naming(file.name(), [&] {
    if (const std::string start = first_bytes(file); !start.starts_with('{')) {
      refuse_other_format(start, "an index of shards");
    }
    if (file.size() > max_header_bytes) {
      throw FormatError(
          fmt::format("the index has {} bytes, over the limit of 100 MB", file.size()));
    }
    IndexReader reader;
    reader.read(file, 0, file.size());
    return reader.take();
  });
}

std::string index_text(const Shards& shards, std::size_t total_bytes) {
  std::vector<std::string> lines;
  for (const auto& [shard, names] : shards) {
    for (const std::string& name : names) {
      lines.push_back(fmt::format("\n    {}: {}", json_string(name), json_string(shard)));
    }
  }
  std::string text = fmt::format(
      "{{\n  \"metadata\": {{\n    \"total_size\": {}\n  }},\n  \"weight_map\": {{{}\n  }}\n}}\n",
      total_bytes, fmt::join(lines, ","));
  if (text.size() > max_header_bytes) {
    throw ValueError(
        fmt::format("the index needs {} bytes, over the limit of 100 MB", text.size()));
  }
  return text;
}

}  // namespace tonnage::formats
