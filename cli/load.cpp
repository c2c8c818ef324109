#include <fmt/format.h>

#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/urls.hpp>

#include "progress_bar.hpp"
#include "tally.hpp"

namespace tonnage::cli {

Report load(const std::string& path, const OpenOptions& opening,
            const std::vector<std::string>& only, LoadOptions options, bool force) {
  const Stopwatch clock;
  const Checkpoint whole = open_for(path, opening, only);
  detail::check_keep(detail::shown(path), whole.tensors(), options.keep, force, note);
  const Checkpoint checkpoint = selected(whole, only);
  const double open_seconds = clock.seconds();

  // Any program pays once for CUDA's context, so that is timed apart.
  const Stopwatch starting;
  const Device device = detail::resolve(options.device);
  if (device != Device::cpu()) {
    Stream::legacy(device.is_cuda() ? device : Device::cuda()).synchronize();
  }
  const double start_seconds = starting.seconds();

  std::vector<std::string> overflowed;
  double seconds = open_seconds;
  {
    ProgressBar bar;
    options.progress = std::ref(bar);
    if (force) {
      options.on_overflow = [&](const std::string& name) { overflowed.push_back(name); };
    }
    const Stopwatch loading;
    const auto arrays = checkpoint.load(options);
    seconds += loading.seconds();
  }
  Job job{checkpoint, options.dtype, checkpoint.loaded_dtypes(options.dtype, options.keep),
          overflowed, seconds};
  job.shares_ties = true;
  Report report = tally(job, path, " on " + device.name());
  report.json.update({{"device", device.name()}, {"cuda_start_seconds", start_seconds}});
  report.text += device == Device::cpu()
                     ? "\n"
                     : fmt::format(", after {:.0f} ms to start CUDA\n", 1e3 * start_seconds);
  return report;
}

}  // namespace tonnage::cli
