#include "io/json.hpp"

#include <fmt/format.h>

#include <tonnage/error.hpp>

#include "core/text.hpp"

namespace tonnage::io {

namespace {

/// For its error message, the parser would spell out each of these in eight bytes.
void blank_line_breaks(std::string& text) {
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (in_string && text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      in_string = !in_string;
    } else if (!in_string && (text[at] == '\n' || text[at] == '\r' || text[at] == '\t')) {
      text[at] = ' ';
    }
  }
}

}  // namespace

void JsonReader::read(std::string text) {
  blank_line_breaks(text);
  size_ = text.size();
  if (const std::size_t nul = text.find('\0'); nul != std::string_view::npos) {
    refuse_syntax(nul);  // The parser would take it for the end.
  }
  nlohmann::json::sax_parse(text, this);
}

// The parser's own message quotes the input, which may be huge or not text at all.
bool JsonReader::parse_error(std::size_t position, const std::string& /*token*/,
                             const nlohmann::json::exception& /*error*/) {
  refuse_syntax(position);
}

void JsonReader::refuse_syntax(std::size_t position) const {
  if (position > size_) {
    throw FormatError(fmt::format(
        "{} is not valid JSON: it stops short after {} bytes; is the download complete?", what_,
        size_));
  }
  throw FormatError(
      fmt::format("{} is not valid JSON in UTF-8, from about its byte {}", what_, position));
}

bool JsonReader::descend() {
  constexpr std::size_t max_depth = 64;
  if (++depth_ > max_depth) {
    throw FormatError(fmt::format("{} is nested more than {} deep", what_, max_depth));
  }
  return true;
}

bool JsonReader::ascend() {
  --depth_;
  return true;
}

std::string json_string(const std::string& text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error&) {
    throw ValueError(
        fmt::format("{} is not UTF-8, as names and metadata must be", detail::quote(text)));
  }
}

}  // namespace tonnage::io
