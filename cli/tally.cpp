#include "tally.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/urls.hpp>

namespace tonnage::cli {

Report tally(const Job& job, const std::string& file, std::string_view where) {
  using detail::format_bytes;
  for (const std::string& tensor : job.overflowed) {
    note(fmt::format(
        "tensor {} overflowed or became all zeros in {}; --keep exempts a tensor by name",
        detail::quote(tensor), name(job.dtype.value())));
  }
  const std::vector<TensorInfo>& tensors = job.checkpoint.tensors();
  const std::vector<DType>& dtypes = job.dtypes;
  const std::vector<std::size_t> ties = job.checkpoint.ties(dtypes);
  std::size_t bytes_read = job.checkpoint.stored_bytes();
  std::size_t converted = 0;
  std::size_t quantised = 0;
  std::size_t bytes = 0;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const TensorInfo& tensor = tensors[at];
    const DType to = job.quantised ? job.quantised->tensor(tensor.name).dtype : dtypes[at];
    (to != dtypes[at] ? quantised : converted) += to != tensor.dtype ? 1 : 0;
    if (job.shares_ties && ties[at] != at) {
      bytes_read -= tensor.nbytes;
    } else {
      bytes += tensor.nbytes / element_size(tensor.dtype) * element_size(to);
    }
  }
  bytes = job.quantised ? job.quantised->stored_bytes() : bytes;
  const std::size_t count = tensors.size();
  const double speed = static_cast<double>(bytes_read) / job.seconds / 1e9;
  return {
      {{"file", without_secrets(file)},
       {"dtype", job.dtype ? Json(name(*job.dtype)) : Json()},
       {"tensors", count},
       {"converted", converted},
       {"quantized", quantised},
       {"overflowed", job.overflowed},
       {"bytes_read", bytes_read},
       {"bytes", bytes},
       {"seconds", job.seconds},
       {"gb_per_second", speed}},
      fmt::format("{}: {}, {}{}{}{}\nread {} in {:.1f} ms: {} GB/s", detail::shown(file),
                  detail::count_of(count, "tensor"), format_bytes(bytes), where,
                  job.dtype ? fmt::format(", {} converted to {}", converted, name(*job.dtype)) : "",
                  job.quantised ? fmt::format(", {} quantised", quantised) : "",
                  format_bytes(bytes_read), 1e3 * job.seconds,
                  speed < 0.01 ? "under 0.01" : fmt::format("{:.2f}", speed))};
}

Checkpoint open_for(const std::string& path, OpenOptions opening,
                    const std::vector<std::string>& only) {
  try {
    return Checkpoint(path, opening);
  } catch (const Error&) {  // A file that the selection doesn't need may be damaged or missing.
    if (only.empty()) {
      throw;
    }
  }
  opening.only = only;
  return Checkpoint(path, opening);
}

Checkpoint selected(const Checkpoint& checkpoint, const std::vector<std::string>& only) {
  return only.empty() ? checkpoint : checkpoint.select(only);
}

// A failure to print a note doesn't fail the work.
void note(std::string_view text) {
  std::fputs(fmt::format("tonnage: note: {}\n", text).c_str(), stderr);
}

std::string without_secrets(const std::string& path) {
  return detail::is_url(path) ? detail::shown(path) : path;
}

}  // namespace tonnage::cli
