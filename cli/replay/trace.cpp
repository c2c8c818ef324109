#include "replay/trace.hpp"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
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

/// The next line that has any value, or no fields at the file's end. `line` counts up to it.
Fields next_row(std::istream& file, std::size_t& line) {
  std::array<char, max_line_bytes> buffer;
  for (++line; file.getline(buffer.data(), buffer.size()); ++line) {
    const std::string_view text(buffer.data(),
                                static_cast<std::size_t>(file.gcount()) - (file.eof() ? 0 : 1));
    refuse_lone_returns(text);
    Fields fields = split(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0));
    if (!std::ranges::all_of(fields, &std::string::empty)) {
      return fields;
    }
  }
  if (!file.eof()) {
    refuse_lone_returns(buffer.data());
    throw ValueError(fmt::format("longer than {} bytes; is this a trace?", max_line_bytes - 1));
  }
  return {};
}

std::size_t column_of(const Fields& header, const char* wanted) {
  for (std::size_t column = 0; column < header.size(); ++column) {
    if (strcasecmp(header[column].c_str(), wanted) == 0) {
      return column;
    }
  }
  throw ValueError(
      fmt::format("the header has no column \"{}\"; a trace is UTF-8 text, not "
                  "compressed, that starts with op,id,bytes",
                  wanted));
}

/// Throws ValueError, with `line` at the fault.
Trace read_rows(std::istream& file, std::size_t& line) {
  const Fields header = next_row(file, line);
  if (header.empty()) {
    throw ValueError("the header op,id,bytes is missing");
  }
  const std::array columns{column_of(header, "op"), column_of(header, "id"),
                           column_of(header, "bytes")};
  Trace trace;
  std::unordered_map<std::string, Operation> live;
  for (Fields row = next_row(file, line); !row.empty(); row = next_row(file, line)) {
    if (row.size() != header.size()) {
      throw ValueError(
          fmt::format("{} values stand under a header of {}", row.size(), header.size()));
    }
    const std::string& op = row[columns[0]];
    const std::string& id = row[columns[1]];
    const std::string& bytes = row[columns[2]];
    if (op == "a") {
      trace.operations.push_back({true, trace.blocks++, parse_count(bytes, "bytes"), line});
      if (!live.emplace(id, trace.operations.back()).second) {
        throw ValueError(fmt::format("block {} is allocated already", quote(id)));
      }
      continue;
    }
    if (op != "f") {
      throw ValueError(fmt::format("op is {}, but must be a or f", quote(op)));
    }
    const auto block = live.extract(id);
    if (!block) {
      throw ValueError(fmt::format("block {} is freed, but not allocated", quote(id)));
    }
    if (!bytes.empty() && parse_count(bytes, "bytes") != block.mapped().bytes) {
      throw ValueError(fmt::format("block {} is freed with {} bytes, but has {}", quote(id), bytes,
                                   block.mapped().bytes));
    }
    trace.operations.push_back({false, block.mapped().block, block.mapped().bytes, line});
  }
  return trace;
}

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
  file.exceptions(std::ios::badbit);
  std::size_t line = 0;
  try {
    return read_rows(file, line);
  } catch (const std::ios::failure& error) {
    throw SystemError(path, error.code().value());
  } catch (const ValueError& error) {
    throw FormatError(fmt::format("{}: line {}: {}", path, line, error.what()));
  }
}

}  // namespace tonnage::cli
