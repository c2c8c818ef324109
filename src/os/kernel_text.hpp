// The text in which the system describes the process: its environment, /proc and /sys.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace tonnage::os {

/// The whole file, or an empty string if it can't be read.
std::string read_kernel_text(const std::string& path);

/// The unsigned number that `text` starts with, after any blanks. "max" and "-1" give nothing.
std::optional<std::size_t> leading_number(std::string_view text);

/// The number on the line whose first word is `key`.
std::optional<std::size_t> keyed_number(std::string_view text, std::string_view key);

/// Removes and returns what comes before the first `separator`, or all of `text` if it has none.
std::string_view take_until(std::string_view& text, char separator);

/// The value of the first of these environment variables that is set and isn't empty.
std::string variable(std::initializer_list<const char*> names);

}  // namespace tonnage::os
