// The keywords of the calls on files, from Python to C++.
#pragma once

#include <tonnage/checkpoint.hpp>

#include "arguments.hpp"
#include "callbacks.hpp"

namespace tonnage::python {

/// Empty for None.
std::string optional_text(nb::handle text, const char* what);
inline bool is_true(nb::handle value) { return static_cast<bool>(nb::bool_(value)); }
/// One pattern, or an iterable of them.
std::vector<std::string> patterns_of(nb::handle given);
Slice to_slice(nb::handle slice);
/// What a snapshot may take of each GPU, by its index.
using GpuBudgets = std::map<int, std::size_t>;

/// Sets those of the options that `Options` has. Those of a job have the keyword "is_job".
template <class Options>
Options options_of(const nb::kwargs& given, const Stream& stream) {
  Options options;
  options.stream = stream;
  options.progress = to_progress(given["progress"], given.contains("is_job"));
  options.on_overflow = to_handler<std::string>(given["on_overflow"]);
  if constexpr (requires { options.keep; }) {
    options.dtype = optional_dtype(given["dtype"]);
    options.keep = patterns_of(given["keep"]);
    options.variant = optional_text(given.get("variant", nb::none()), "variant");
    options.on_warning = to_handler<std::string>(given.get("on_warning", nb::none()));
  }
  if constexpr (requires { options.metadata; }) {
    const nb::handle metadata = given["metadata"];
    for (const auto [key, value] :
         nb::cast<nb::dict>(metadata.is_none() ? nb::dict() : nb::handle(&PyDict_Type)(metadata))) {
      options.metadata[from_text(key, "a key of metadata")] =
          from_text(value, "a value of metadata");
    }
    options.force = is_true(given["force"]);
    options.quantize = optional_text(given.get("quantize", nb::none()), "quantize");
    options.budget = unless_none(given.get("budget", nb::none()), to_bytes, "budget");
    options.shard_bytes = unless_none(given["shard_bytes"], to_bytes, "shard_bytes");
  } else {
    options.direct_io = is_true(given["direct_io"]);
  }
  return options;
}

}  // namespace tonnage::python
