#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <tonnage/interop/text.hpp>

namespace tonnage::detail {

namespace {

/// Unicode's line breaks, and its controls that reverse the order of text.
bool steers_text(std::string_view character) {
  return character.size() == 3 && ((character >= "\xE2\x80\xA8" && character <= "\xE2\x80\xAE") ||
                                   (character >= "\xE2\x81\xA6" && character <= "\xE2\x81\xA9"));
}

/// The bytes of the UTF-8 character that starts the text, or 0 if none does.
std::size_t character_bytes(std::string_view text, bool allows_surrogates = false) {
  const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(text[at]); };
  if (byte(0) < 0x80) {
    return 1;
  }
  const auto bytes = static_cast<std::size_t>(std::countl_one(byte(0)));
  if (bytes < 2 || bytes > 4 || bytes > text.size()) {
    return 0;
  }
  unsigned code = byte(0) & 0x7FU >> bytes;
  for (std::size_t at = 1; at < bytes; ++at) {
    if ((byte(at) & 0xC0) != 0x80) {
      return 0;
    }
    code = code << 6 | (byte(at) & 0x3FU);
  }
  constexpr std::array least{0x80U, 0x800U, 0x10000U};
  const bool is_character = code <= 0x10FFFF && (allows_surrogates || code >> 11 != 0xD800 >> 11);
  return is_character && code >= least.at(bytes - 2) ? bytes : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  for (std::size_t bytes = 0; !text.empty(); text.remove_prefix(std::max<std::size_t>(bytes, 1))) {
    const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(text[at]); };
    bytes = character_bytes(text);
    if (bytes == 0 || byte(0) < 0x20 || byte(0) == 0x7F) {
      result += fmt::format("\\x{:02x}", byte(0));
    } else if (byte(0) == 0xC2 && byte(1) < 0xA0) {
      result += fmt::format("\\u{:04x}", byte(1));  // U+0080 to U+009F are controls too.
    } else if (steers_text(text.substr(0, bytes))) {
      result += fmt::format("\\u{:04x}", 0x2000 + (byte(1) & 0x3F) * 64 + (byte(2) & 0x3F));
    } else {
      result += text.substr(0, bytes);
    }
  }
  return result;
}

std::string quote(std::string_view text) {
  std::size_t end = 200;
  if (text.size() <= end) {
    return fmt::format("\"{}\"", printable(text));
  }
  while (end > 0 && (static_cast<unsigned char>(text[end]) & 0xC0) == 0x80) {
    --end;  // Not in the middle of a character.
  }
  return fmt::format("\"{}...\"", printable(text.substr(0, end)));
}

std::string count_of(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string some_of(const std::vector<std::string>& items, std::size_t most) {
  const std::size_t shown = std::min(most, items.size());
  return fmt::format("{}{}", fmt::join(items.data(), items.data() + shown, ", "),
                     shown < items.size() ? fmt::format(" and {} more", items.size() - shown) : "");
}

bool is_utf8(std::string_view text, bool allows_surrogates) {
  for (std::size_t bytes = 1; bytes != 0 && !text.empty(); text.remove_prefix(bytes)) {
    bytes = character_bytes(text, allows_surrogates);
  }
  return text.empty();
}

std::string format_bytes(std::size_t bytes) {
  if (bytes < 1024) {
    return fmt::format("{} B", bytes);
  }
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024; ++unit) {
    amount /= 1024;
  }
  return fmt::format("{:.1f} {}", amount, units.at(unit));
}

std::string lower_case(std::string text) {
  for (char& letter : text) {
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return text;
}

std::optional<std::size_t> to_number(std::string_view text) {
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

}  // namespace tonnage::detail
