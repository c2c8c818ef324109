#pragma once

#include <string>

namespace tonnage::detail {

/// Changes only ASCII's letters, whatever the locale.
inline std::string lower_case(std::string text) {
  for (char& letter : text) {
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return text;
}

}  // namespace tonnage::detail
