#include "os/kernel_text.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "os/descriptor.hpp"

namespace tonnage::os {

std::string read_kernel_text(const std::string& path) {
  const Descriptor file(uninterrupted([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC); }));
  if (file.get() < 0) {
    return {};
  }
  // These files report no size, so they are read until they end.
  std::string text;
  std::array<char, 4096> part{};
  while (true) {
    const ssize_t count = uninterrupted([&] { return read(file.get(), part.data(), part.size()); });
    if (count <= 0) {
      return count == 0 ? text : std::string();
    }
    text.append(part.data(), static_cast<std::size_t>(count));
  }
}

std::optional<std::size_t> leading_number(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  std::size_t number = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), number);
  return result.ec == std::errc{} ? std::optional(number) : std::nullopt;
}

std::optional<std::size_t> keyed_number(std::string_view text, std::string_view key) {
  while (!text.empty()) {
    const std::string_view line = take_until(text, '\n');
    if (line.substr(0, line.find_first_of(" \t")) == key) {
      return leading_number(line.substr(key.size()));
    }
  }
  return std::nullopt;
}

std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

std::string variable(std::initializer_list<const char*> names) {
  for (const char* const name : names) {
    if (const char* const value = std::getenv(name);  // NOLINT(*-mt-unsafe)
        value != nullptr && *value != 0) {
      return value;
    }
  }
  return {};
}

}  // namespace tonnage::os
