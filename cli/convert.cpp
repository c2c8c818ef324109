#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.hpp"
#include "io/target.hpp"
#include "progress_bar.hpp"
#include "signals.hpp"
#include "tally.hpp"

namespace tonnage::cli {

Report convert(const std::string& in, const std::string& out, SaveOptions options, bool force) {
  const Stopwatch clock;
  const Checkpoint checkpoint(in);
  const io::Location source(in, io::locate(in));
  const bool is_careful = !force && io::choose_target(out, options, &source).replaces_source;
  const auto stop_if_careful = [&](const std::vector<std::string>& mistakes) {
    if (is_careful && !mistakes.empty()) {
      throw ValueError(
          fmt::format("{}: {}, so the source was not replaced; --force replaces it anyway",
                      detail::printable(out), fmt::join(mistakes, ", ")));
    }
  };
  stop_if_careful(unmatched_patterns(checkpoint, options.keep));

  std::vector<std::string> overflowed;
  std::vector<std::string> files;
  {
    ProgressBar bar;
    options.progress = [&](std::size_t done, std::size_t total) {
      bar.show(done, total);
      if (!overflowed.empty()) {
        std::vector<std::string> names;
        std::transform(overflowed.begin(), overflowed.end(), std::back_inserter(names),
                       detail::quote);
        stop_if_careful({fmt::format("values overflowed in {}", fmt::join(names, ", "))});
      }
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
            files.size() > 1 ? " in " + detail::count_of(files.size() - 1, "shard") : "");
  if (files.back().ends_with(".npy") && !checkpoint.metadata().empty()) {
    note("a .npy file can't hold metadata, so that was left out");
  }
  report.json.update({{"source", in}, {"files", files}});
  report.text += "\n";
  return report;
}

}  // namespace tonnage::cli
