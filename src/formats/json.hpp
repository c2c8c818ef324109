// The JSON in headers and indexes.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <unordered_set>

#include "io/source.hpp"

namespace tonnage::formats {

/// Takes the parser's events. A tree would keep only the last of two equal keys, and would cost
/// many times the text's size.
class JsonReader : public nlohmann::json_sax<nlohmann::json> {
 public:
  /// `what` names the text in messages.
  explicit JsonReader(std::string_view what) : what_(what) {}

  /// Reads a range of a file piece by piece, and so stops at the first fault. Throws FormatError.
  void read(const io::Source& file, std::uint64_t offset, std::size_t bytes);

  bool end_object() final { return ascend(); }
  bool end_array() final { return ascend(); }
  bool binary(binary_t& /*value*/) final { return false; }
  bool parse_error(std::size_t position, const std::string& token,
                   const nlohmann::json::exception& error) final;

  [[noreturn]] void refuse_syntax(std::size_t position) const;

 protected:
  std::size_t depth() const { return depth_; }
  bool descend();
  /// Throws FormatError if an earlier call had this tensor's name.
  void require_new_name(const std::string& name);

 private:
  bool ascend();

  std::string_view what_;
  std::size_t size_ = 0;
  std::size_t depth_ = 0;
  std::pmr::monotonic_buffer_resource name_memory_;
  std::pmr::unordered_set<std::pmr::string> names_{&name_memory_};
};

/// Throws FormatError for any other value. `what` names it.
std::int64_t json_integer(const nlohmann::json& value, std::string_view what);

/// In quotes, with escapes. Throws ValueError unless the text is UTF-8.
std::string json_string(const std::string& text);

}  // namespace tonnage::formats
