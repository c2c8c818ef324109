#include "replay/trace.hpp"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <functional>
#include <optional>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>
#include <unordered_map>

namespace tonnage::cli {
namespace {

using detail::quote;
using Fields = std::vector<std::string>;

constexpr std::size_t max_line_bytes = 4096;

/// No value holds a separator, so any of those that spreadsheets write will do.
Fields split(std::string_view line) {
  constexpr std::string_view padding = " \r\"";
  Fields fields;
  for (std::size_t start = 0, end = 0; end != std::string_view::npos; start = end + 1) {
    end = line.find_first_of(",;\t", start);
    std::string_view field = line.substr(start, end - start);
    field = field.substr(0, field.find_last_not_of(padding) + 1);
    fields.emplace_back(field.substr(std::min(field.size(), field.find_first_not_of(padding))));
  }
  return fields;
}

void refuse_lone_returns(std::string_view line) {
  // A return, and then an operation: UTF-16 and compressed files have returns of other kinds.
  if (line.find("\ra,") != std::string_view::npos || line.find("\ra;") != std::string_view::npos) {
    throw ValueError("lines end with CR alone; save the file with LF or CRLF line ends");
  }
}

class TraceReader {
 public:
  void read(const Fields& fields, std::size_t line) {
    if (std::all_of(fields.begin(), fields.end(), std::mem_fn(&std::string::empty))) {
      return;
    }
    if (!columns_) {
      read_header(fields);
      return;
    }
    if (fields.size() != width_) {
      throw ValueError(fmt::format("{} values stand under a header of {}", fields.size(), width_));
    }
    const std::string& op = fields[(*columns_)[0]];
    const std::string& id = fields[(*columns_)[1]];
    const std::string& bytes = fields[(*columns_)[2]];
    if (op == "a") {
      const Operation allocation{true, trace_.blocks++, parse_count(bytes, "bytes"), line};
      if (!live_.emplace(id, allocation).second) {
        throw ValueError(fmt::format("block {} is allocated already", quote(id)));
      }
      trace_.operations.push_back(allocation);
      return;
    }
    if (op != "f") {
      throw ValueError(fmt::format("op is {}, but must be a or f", quote(op)));
    }
    const auto block = live_.extract(id);
    if (!block) {
      throw ValueError(fmt::format("block {} is freed, but not allocated", quote(id)));
    }
    if (!bytes.empty() && parse_count(bytes, "bytes") != block.mapped().bytes) {
      throw ValueError(fmt::format("block {} is freed with {} bytes, but has {}", quote(id), bytes,
                                   block.mapped().bytes));
    }
    trace_.operations.push_back({false, block.mapped().block, block.mapped().bytes, line});
  }

  bool has_header() const { return columns_.has_value(); }
  Trace take() { return std::move(trace_); }

 private:
  void read_header(const Fields& fields) {
    const auto column = [&](const char* wanted) {
      const auto found = std::find_if(fields.begin(), fields.end(), [&](const std::string& field) {
        return strcasecmp(field.c_str(), wanted) == 0;
      });
      if (found == fields.end()) {
        throw ValueError(
            fmt::format("the header has no column \"{}\"; a trace is UTF-8 text, not compressed, "
                        "that starts with op,id,bytes",
                        wanted));
      }
      return static_cast<std::size_t>(found - fields.begin());
    };
    columns_ = {column("op"), column("id"), column("bytes")};
    width_ = fields.size();
  }

  std::optional<std::array<std::size_t, 3>> columns_;
  std::size_t width_ = 0;
  std::unordered_map<std::string, Operation> live_;
  Trace trace_;
};

}  // namespace

std::size_t parse_count(std::string_view text, std::string_view what) {
  const std::optional<std::size_t> count = detail::to_number(text);
  if (!count) {
    throw ValueError(
        fmt::format("{} is {}, but must be plain digits, below 2^64", what, quote(text)));
  }
  return *count;
}

Trace read_trace(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw SystemError(path, errno);
  }
  TraceReader reader;
  std::array<char, max_line_bytes> buffer{};
  std::size_t line = 1;
  try {
    for (; file.getline(buffer.data(), buffer.size()); ++line) {
      const std::string_view text(buffer.data(),
                                  static_cast<std::size_t>(file.gcount()) - (file.eof() ? 0 : 1));
      refuse_lone_returns(text);
      reader.read(split(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0)), line);
    }
    if (file.bad()) {
      throw SystemError(path, errno);
    }
    if (!file.eof()) {
      refuse_lone_returns(buffer.data());
      throw ValueError(fmt::format("longer than {} bytes; is this a trace?", max_line_bytes - 1));
    }
    if (!reader.has_header()) {
      throw ValueError("the header op,id,bytes is missing");
    }
  } catch (const ValueError& error) {
    throw FormatError(fmt::format("{}: line {}: {}", path, line, error.what()));
  }
  return reader.take();
}

}  // namespace tonnage::cli
