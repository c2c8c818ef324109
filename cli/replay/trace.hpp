// Allocation traces: CSV with the columns op ("a" or "f"), id and bytes.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace tonnage::cli {

struct Operation {
  bool allocates;
  std::size_t block;  // Numbered from 0, in the order of allocation.
  std::size_t bytes;
  std::size_t line;
};

struct Trace {
  std::vector<Operation> operations;
  std::size_t blocks = 0;
};

/// Throws SystemError, or a FormatError that names the file and the line.
Trace read_trace(const std::string& path);

/// Digits alone. Throws a ValueError that names `what`.
std::size_t parse_count(std::string_view text, std::string_view what);

}  // namespace tonnage::cli
