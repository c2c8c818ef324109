#include "file_options.hpp"

namespace tonnage::python {

std::string optional_text(nb::handle text, const char* what) {
  return text.is_none() ? std::string() : from_text(text, what);
}

std::vector<std::string> patterns_of(nb::handle given) {
  if (nb::isinstance<nb::str>(given)) {
    return {from_text(given, "a pattern")};
  }
  std::vector<std::string> patterns;
  for (const nb::handle pattern : given) {
    patterns.push_back(from_text(pattern, "a pattern"));
  }
  return patterns;
}

Slice to_slice(nb::handle slice) {
  if (nb::len(slice) != 3) {
    throw ValueError("a slice is an axis, a begin and an end");
  }
  for (const nb::handle number : slice) {
    if (number < nb::int_(0)) {
      throw IndexError(std::string(nb::repr(slice).c_str()) +
                       " is outside any tensor: none of its numbers may be negative");
    }
  }
  return {to_size(slice[0], "a slice's axis"), to_size(slice[1], "a slice's begin"),
          to_size(slice[2], "a slice's end")};
}

}  // namespace tonnage::python
