#include <fmt/format.h>

#include <algorithm>

#include "core/backend.hpp"
#include "core/dtype_traits.hpp"
#include "core/text.hpp"
#include "io/load_dtype.hpp"
#include "stopwatch.hpp"
#include "verbs.hpp"

namespace tonnage::cli {

Report load(const std::string& path, const LoadOptions& options) {
  using detail::format_bytes;
  const Stopwatch opening;
  const Checkpoint checkpoint(path);
  const double open_seconds = opening.seconds();

  // Any program pays once for CUDA's context, so that is timed apart.
  const Stopwatch starting;
  const Device device = detail::resolve(options.device);
  if (device != Device::cpu()) {
    Stream::legacy(device.is_cuda() ? device : Device::cuda()).synchronize();
  }
  const double start_seconds = starting.seconds();

  const Stopwatch loading;
  const auto arrays = checkpoint.load(options);
  const double seconds = open_seconds + loading.seconds();

  std::size_t bytes_read = 0;
  std::size_t bytes = 0;
  std::size_t converted = 0;
  bool narrowed = false;
  bool has_fp8 = false;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    const Array& array = arrays.at(tensor.name);
    bytes_read += tensor.nbytes;
    bytes += array.nbytes();
    converted += array.dtype() != tensor.dtype ? 1 : 0;
    narrowed |= array.nbytes() < tensor.nbytes;
    has_fp8 |= detail::is_real_float(tensor.dtype) && element_size(tensor.dtype) == 1;
  }
  for (const std::string& pattern : options.keep) {
    if (std::none_of(arrays.begin(), arrays.end(),
                     [&](const auto& entry) { return io::matches(pattern, entry.first); })) {
      fmt::print(stderr, "tonnage: note: --keep {} matches no tensor\n", detail::quote(pattern));
    }
  }
  if (has_fp8 && narrowed && options.keep.empty()) {
    fmt::print(stderr,
               "tonnage: note: this model has fp8 weights, and its scales may have been narrowed; "
               "--keep '*scale*' leaves them as they are\n");
  }

  const double speed = static_cast<double>(bytes_read) / seconds / 1e9;
  Report report{{{"file", path},
                 {"device", device.name()},
                 {"dtype", options.dtype ? Json(name(*options.dtype)) : Json()},
                 {"tensors", arrays.size()},
                 {"converted", converted},
                 {"bytes_read", bytes_read},
                 {"bytes", bytes},
                 {"seconds", seconds},
                 {"gb_per_second", speed},
                 {"cuda_start_seconds", start_seconds}},
                fmt::format("{}: {} tensors, {} on {}", detail::printable(path), arrays.size(),
                            format_bytes(bytes), device.name())};
  if (options.dtype) {
    report.text += fmt::format(", {} converted to {}", converted, name(*options.dtype));
  }
  report.text += fmt::format("\nread {} in {:.1f} ms: {:.2f} GB/s", format_bytes(bytes_read),
                             1e3 * seconds, speed);
  report.text += device == Device::cpu()
                     ? "\n"
                     : fmt::format(", after {:.0f} ms to start CUDA\n", 1e3 * start_seconds);
  return report;
}

}  // namespace tonnage::cli
