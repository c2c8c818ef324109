// PyTorch's files as archives of bytes, beneath tonnage.torch.save and tonnage.torch.dcp.
#include <tonnage/interop/archives.hpp>
#include <tonnage/interop/checkpoint_access.hpp>

#include "bindings.hpp"
#include "copies.hpp"
#include "file_options.hpp"
#include "jobs.hpp"

namespace tonnage::python {
namespace {

/// Calls one of the library's saves. Each archive is a list of a name, an array of bytes, and
/// whether that is lent.
template <class Save>
auto save_archives_with(const Save& save, nb::handle path, const nb::list& given,
                        const detail::ArchiveOptions& options) {
  std::vector<detail::Archive> archives;
  std::vector<Elements> sources;
  for (const nb::handle entries : given) {
    detail::Archive& archive = archives.emplace_back();
    for (const nb::handle entry : entries) {
      archive.push_back({from_text(entry[0], "an entry's name"),
                         sources.emplace_back(elements_of(entry[1])).view, is_true(entry[2])});
    }
  }
  const auto file = to_path(path);
  const Unlocked scope;
  const Stream none;
  Participants call(none);
  auto source = sources.begin();
  for (detail::Archive& archive : archives) {
    for (detail::ArchiveEntry& entry : archive) {
      entry.bytes = call.add(*source++);
    }
  }
  return save(file, archives, options);
}

detail::ArchiveOptions archive_options_of(const nb::kwargs& given) {
  const Callbacks callbacks(given.get("raised", nb::none()));
  return {to_size(given["alignment"], "an alignment"), callbacks.progress(given["progress"]),
          callbacks.text_handler(given["on_warning"]), is_true(given.get("force", nb::none()))};
}

Integers save_now(nb::handle path, const nb::list& archives, const nb::kwargs& given) {
  return to_tuple(
      save_archives_with(detail::save_archives, path, archives, archive_options_of(given)));
}

Integers save_rank_file(nb::handle path, const nb::list& archives, const nb::kwargs& given) {
  return to_tuple(
      save_archives_with(detail::save_rank_file, path, archives, archive_options_of(given)));
}

JobObject save_later(nb::handle path, const nb::list& archives, const nb::kwargs& given) {
  detail::ArchiveOptions options = archive_options_of(given);
  if (!given["budget"].is_none()) {
    options.budget = to_size(given["budget"], "budget");
  }
  for (const auto [gpu, bytes] : nb::cast<nb::dict>(given["gpu_budgets"])) {
    options.gpu_budgets[nb::cast<int>(gpu)] = to_size(bytes, "gpu_budget");
  }
  options.on_copied = Callbacks(given["raised"]).action(given["on_copied"]);
  return {save_archives_with(detail::save_archives_async, path, archives, options)};
}

Checkpoint open_with_index(nb::handle path, const nb::bytes& index) {
  const auto file = to_path(path);
  const std::string bytes(index.c_str(), index.size());
  return unlocked([&] { return detail::CheckpointAccess::open_with_index(file, bytes); });
}

void check_path(nb::handle path) {
  const auto file = to_path(path);
  unlocked([&] { detail::check_archive_path(file); });
}

void commit_rank_files(nb::handle path, const nb::bytes& metadata) {
  const auto file = to_path(path);
  const std::string_view text(metadata.c_str(), metadata.size());
  unlocked([&] { detail::commit_rank_files(file, text); });
}

}  // namespace

void bind_archives(nb::module_& module) {
  module.def("_save_archives", save_now);
  module.def("_save_archives_async", save_later);
  module.def("_open_with_index", open_with_index, "path"_a, "index"_a);
  module.def("_check_archive_path", check_path, "path"_a);
  module.def("_save_rank_file", save_rank_file);
  module.def("_commit_rank_files", commit_rank_files, "path"_a, "metadata"_a);
}

}  // namespace tonnage::python
