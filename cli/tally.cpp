#include "tally.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "core/dtype_traits.hpp"
#include "core/text.hpp"
#include "io/conversion.hpp"

namespace tonnage::cli {
namespace {

void print_notes(const Job& job, const io::Conversion& conversion) {
  const auto any_tensor = [&](const auto& holds) {
    return std::any_of(job.checkpoint.tensors().begin(), job.checkpoint.tensors().end(), holds);
  };
  for (const std::string& mistake : unmatched_patterns(job.checkpoint, job.keep)) {
    note(mistake);
  }
  const auto is_fp8 = [](const TensorInfo& tensor) {
    return tensor.opaque ||
           (detail::is_real_float(tensor.dtype) && element_size(tensor.dtype) == 1);
  };
  const auto narrows = [&](const TensorInfo& tensor) {
    return element_size(conversion.dtype_for(tensor)) < element_size(tensor.dtype);
  };
  if (job.keep.empty() && any_tensor(is_fp8) && any_tensor(narrows)) {
    note(
        "this model has weights of fp8 or less, and its scales may have been narrowed; "
        "--keep '*scale*' leaves them as they are");
  }
  for (const std::string& tensor : job.overflowed) {
    note(fmt::format("tensor {} overflowed {}; --keep exempts a tensor by name",
                     detail::quote(tensor),
                     name(conversion.dtype_for(job.checkpoint.tensor(tensor)))));
  }
}

}  // namespace

std::vector<std::string> unmatched_patterns(const Checkpoint& checkpoint,
                                            const std::vector<std::string>& keep) {
  std::vector<std::string> mistakes;
  for (const std::string& pattern : keep) {
    if (std::none_of(checkpoint.tensors().begin(), checkpoint.tensors().end(),
                     [&](const TensorInfo& tensor) { return io::matches(pattern, tensor.name); })) {
      mistakes.push_back(fmt::format("--keep {} matches no tensor", detail::quote(pattern)));
    }
  }
  return mistakes;
}

Report tally(const Job& job, const std::string& file, std::string_view where) {
  using detail::format_bytes;
  const io::Conversion conversion(job.dtype, job.keep);
  print_notes(job, conversion);
  std::size_t converted = 0;
  std::size_t bytes_read = 0;
  std::size_t bytes = 0;
  for (const TensorInfo& tensor : job.checkpoint.tensors()) {
    const DType to = conversion.dtype_for(tensor);
    converted += to != tensor.dtype ? 1 : 0;
    bytes_read += tensor.nbytes;
    bytes += tensor.nbytes / element_size(tensor.dtype) * element_size(to);
  }
  const std::size_t count = job.checkpoint.tensors().size();
  const double speed = static_cast<double>(bytes_read) / job.seconds / 1e9;
  return {
      {{"file", file},
       {"dtype", job.dtype ? Json(name(*job.dtype)) : Json()},
       {"tensors", count},
       {"converted", converted},
       {"overflowed", job.overflowed},
       {"bytes_read", bytes_read},
       {"bytes", bytes},
       {"seconds", job.seconds},
       {"gb_per_second", speed}},
      fmt::format("{}: {}, {}{}{}\nread {} in {:.1f} ms: {} GB/s", detail::printable(file),
                  detail::count_of(count, "tensor"), format_bytes(bytes), where,
                  job.dtype ? fmt::format(", {} converted to {}", converted, name(*job.dtype)) : "",
                  format_bytes(bytes_read), 1e3 * job.seconds,
                  speed < 0.01 ? "under 0.01" : fmt::format("{:.2f}", speed))};
}

// The work is done by now, so a failure to print doesn't fail it.
void note(std::string_view text) {
  std::fputs(fmt::format("tonnage: note: {}\n", text).c_str(), stderr);
}

}  // namespace tonnage::cli
