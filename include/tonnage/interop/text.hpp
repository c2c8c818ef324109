// How names and sizes appear in messages, and how text is read.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <tonnage/export.hpp>
#include <vector>

namespace tonnage::detail {

/// `text` with escapes for its control characters and for bytes that aren't UTF-8, so that it stays
/// on one line and can't steer a terminal.
TONNAGE_API std::string printable(std::string_view text);

/// Printable, in double quotes, and cut short if it is very long.
TONNAGE_API std::string quote(std::string_view text);

/// Such as "1 tensor" or "2 tensors".
TONNAGE_API std::string count_of(std::size_t count, std::string_view noun);

/// Such as "a, b", or "a, b and 5 more" if `most` is 2.
TONNAGE_API std::string some_of(const std::vector<std::string>& items, std::size_t most);

/// Python's pickles may hold surrogates, which UTF-8 itself forbids.
TONNAGE_API bool is_utf8(std::string_view text, bool allows_surrogates = false);

/// Such as "512 B" or "4.0 GiB".
TONNAGE_API std::string format_bytes(std::size_t bytes);

/// Changes only ASCII's letters, whatever the locale.
TONNAGE_API std::string lower_case(std::string text);

/// Nothing unless the text is digits alone, and below 2^64.
TONNAGE_API std::optional<std::size_t> to_number(std::string_view text);

}  // namespace tonnage::detail
