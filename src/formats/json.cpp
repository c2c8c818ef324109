#include "formats/json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <istream>
#include <streambuf>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>

namespace tonnage::formats {

namespace {

/// A range of a file, as a stream for the parser.
class JsonText final : public std::streambuf {
 public:
  JsonText(const JsonReader& reader, const io::Source& file, std::uint64_t offset,
           std::size_t bytes)
      : reader_(reader), file_(file), offset_(offset), bytes_(bytes) {}

 private:
  int_type underflow() override {
    constexpr std::size_t piece_bytes = std::size_t{64} << 10;
    if (done_ == bytes_) {
      return traits_type::eof();
    }
    piece_ = file_.read_text(offset_ + done_, std::min(piece_bytes, bytes_ - done_));
    if (const std::size_t nul = piece_.find('\0'); nul != std::string::npos) {
      reader_.refuse_syntax(done_ + nul);  // The parser would take it for the end.
    }
    blank_line_breaks();
    done_ += piece_.size();
    setg(piece_.data(), piece_.data(), piece_.data() + piece_.size());
    return traits_type::to_int_type(piece_.front());
  }

  /// For its error message, the parser would spell out each of these in eight bytes.
  void blank_line_breaks() {
    for (char& next : piece_) {
      if (is_escaped_ || (in_string_ && next == '\\')) {
        is_escaped_ = !is_escaped_;
      } else if (next == '"') {
        in_string_ = !in_string_;
      } else if (!in_string_ && (next == '\n' || next == '\r' || next == '\t')) {
        next = ' ';
      }
    }
  }

  const JsonReader& reader_;
  const io::Source& file_;
  std::uint64_t offset_;
  std::size_t bytes_;
  std::size_t done_ = 0;
  std::string piece_;
  bool in_string_ = false;
  bool is_escaped_ = false;
};

}  // namespace

void JsonReader::read(const io::Source& file, std::uint64_t offset, std::size_t bytes) {
  size_ = bytes;
  JsonText text(*this, file, offset, bytes);
  std::istream stream(&text);
  nlohmann::json::sax_parse(stream, this);
  file.check_unchanged();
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

void JsonReader::require_new_name(const std::string& name) {
  if (!names_.emplace(name).second) {
    throw FormatError(fmt::format("{} has the name {} twice", what_, detail::quote(name)));
  }
}

bool JsonReader::ascend() {
  --depth_;
  return true;
}

std::int64_t json_integer(const nlohmann::json& value, std::string_view what) {
  if (!value.is_number_integer()) {
    throw FormatError(fmt::format(
        "{} is {}, and no whole number", what,
        value.is_primitive() ? detail::printable(value.dump().substr(0, 40)) : value.type_name()));
  }
  return value.get<std::int64_t>();
}

std::string json_string(const std::string& text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error&) {
    throw ValueError(
        fmt::format("{} is not UTF-8, as names and metadata must be", detail::quote(text)));
  }
}

}  // namespace tonnage::formats
