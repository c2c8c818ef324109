#include <fmt/format.h>

#include "progress_bar.hpp"
#include "signals.hpp"
#include "tally.hpp"

namespace tonnage::cli {

Report convert(const std::string& in, const std::string& out, SaveOptions options) {
  const Stopwatch clock;
  const Checkpoint checkpoint(in);
  std::vector<std::string> overflowed;
  std::vector<std::string> files;
  {
    ProgressBar bar;
    options.progress = [&](std::size_t done, std::size_t total) {
      bar.show(done, total);
      return !is_interrupted();
    };
    options.on_overflow = [&](const std::string& name) { overflowed.push_back(name); };
    defer_interrupts();
    for (const std::filesystem::path& file : checkpoint.save(out, options)) {
      files.push_back(file);
    }
  }
  Report report =
      tally({checkpoint, options.dtype, options.keep, overflowed, clock.seconds()}, files.back(),
            files.size() > 1 ? fmt::format(" in {} shards", files.size() - 1) : "");
  if (files.back().ends_with(".npy") && !checkpoint.metadata().empty()) {
    note("a .npy file can't hold metadata, so that was left out");
  }
  report.json.update({{"source", in}, {"files", files}});
  report.text += "\n";
  return report;
}

}  // namespace tonnage::cli
