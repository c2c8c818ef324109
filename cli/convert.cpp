#include <fmt/format.h>

#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/saves.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/urls.hpp>
#include <utility>

#include "progress_bar.hpp"
#include "signals.hpp"
#include "tally.hpp"

namespace tonnage::cli {
namespace {

bool is_folder(const std::string& path, const Remote& remote) {
  if (!detail::is_url(path)) {
    return std::filesystem::is_directory(path);
  }
  const bool can_be_listed = !path.starts_with("http");
  return without_secrets(path).ends_with('/') ||
         (can_be_listed && !detail::list_folder(path, remote).empty());
}

/// `--variant` names the variant to read, which the result then is too. Where there is none to
/// read, it makes one: of a file, or of a folder's default checkpoint in another dtype.
Checkpoint open_source(const std::string& in, OpenOptions opening,
                       const std::vector<std::string>& only, SaveOptions& options) {
  opening.skip_objects = true;
  if (opening.variant.empty() || detail::has_variant(in, opening.variant, opening.remote) ||
      (!options.dtype && !opening.dequantize && is_folder(in, opening.remote))) {
    return open_for(in, opening, only);
  }
  options.variant = std::exchange(opening.variant, {});
  const Checkpoint checkpoint = open_for(in, opening, only);
  note(fmt::format("{} has no variant {}, so this makes one", detail::shown(in),
                   detail::quote(options.variant)));
  return checkpoint;
}

}  // namespace

Report convert(const std::string& in, const OpenOptions& opening, const std::string& out,
               const std::vector<std::string>& only, SaveOptions options) {
  const Stopwatch clock;
  const Checkpoint checkpoint = selected(open_source(in, opening, only, options), only);
  std::vector<std::string> overflowed;
  detail::SaveResult saved;
  {
    ProgressBar bar;
    options.progress = std::ref(bar);
    if (options.force) {
      options.on_overflow = [&](const std::string& name) { overflowed.push_back(name); };
    }
    options.on_warning = note;
    options.remote = opening.remote;
    defer_interrupts();
    saved = detail::convert(checkpoint, out, options);
  }
  const std::vector<std::string> files(saved.files.begin(), saved.files.end());
  const std::vector<std::string> removed(saved.removed.begin(), saved.removed.end());
  Job job{checkpoint, options.dtype, saved.dtypes, overflowed, clock.seconds()};
  if (!options.quantize.empty()) {
    job.quantised.emplace(files.back());
  }
  const char* const part = files.back().ends_with("/model_index.json") ? "file" : "shard";
  Report report = tally(job, files.back(),
                        files.size() > 1 ? " in " + detail::count_of(files.size() - 1, part) : "");
  for (const std::string& file : removed) {
    note("removed " + detail::shown(file));
  }
  report.json.update({{"source", without_secrets(in)}, {"files", files}, {"removed", removed}});
  report.text += "\n";
  return report;
}

}  // namespace tonnage::cli
