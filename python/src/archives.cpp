// PyTorch's files as archives of bytes, beneath tonnage.torch.save and tonnage.torch.dcp.
#include <tonnage/interop/archives.hpp>
#include <tonnage/interop/checkpoint_access.hpp>

#include "bindings.hpp"
#include "borrowing.hpp"
#include "copies.hpp"
#include "file_options.hpp"
#include "jobs.hpp"
#include "remote.hpp"

namespace tonnage::python {
namespace {

/// Calls one of the library's saves. Each archive is a list of a name, an array of bytes, and
/// whether that is lent.
template <class Save>
auto save_archives_with(const Save& save, nb::handle path, const nb::list& given,
                        const detail::ArchiveOptions& options) {
  std::vector<detail::Archive> archives;
  Borrower borrower;
  std::vector<std::pair<Elements, View*>> held;
  for (const nb::handle entries : given) {
    const nb::tuple listed(entries);
    detail::Archive& archive = archives.emplace_back();
    archive.reserve(listed.size());  // `held` points into it.
    for (const nb::handle entry : listed) {
      const auto borrowed = borrower.borrow(entry[1], Access::read);
      const Elements source = borrowed
                                  ? Elements{View(borrowed->span.data(), borrowed->span.dtype(),
                                                  {{borrowed->span.size(), 1}})}
                                  : elements_of(entry[1]);
      archive.push_back({from_text(entry[0], "an entry's name"), source.view, is_true(entry[2])});
      if (!borrowed) {
        held.emplace_back(source, &archive.back().bytes);
      }
    }
  }
  const auto file = to_path(path);
  const Unlocked scope;
  const Stream none;
  Participants call(none);
  for (auto& [source, bytes] : held) {
    *bytes = call.add(source);
  }
  return save(file, archives, options);
}

detail::ArchiveOptions archive_options_of(nb::handle path, const nb::kwargs& given) {
  return {to_size(given["alignment"], "an alignment"),
          to_progress(given["progress"], given.contains("is_job")),
          to_handler<std::string>(given["on_warning"]), is_true(given.get("force", nb::none())),
          to_remote(path, given["remote"])};
}

template <auto Save>
auto save_now(nb::handle path, const nb::list& archives, const nb::kwargs& given) {
  return save_archives_with(Save, path, archives, archive_options_of(path, given));
}

JobObject save_later(nb::handle path, const nb::list& archives, const nb::kwargs& given) {
  detail::ArchiveOptions options = archive_options_of(path, given);
  options.budget = unless_none(given["budget"], to_bytes, "budget");
  options.gpu_budgets = nb::cast<GpuBudgets>(given["gpu_budgets"]);
  options.on_copied = to_handler<>(given["on_copied"]);
  return {save_archives_with(detail::save_archives_async, path, archives, options)};
}

Checkpoint open_with_index(nb::handle path, const nb::bytes& index, nb::handle given) {
  const auto file = to_path(path);
  const std::string bytes(index.c_str(), index.size());
  const Remote remote = to_remote(path, given);
  return interruptible(
      [&] { return detail::CheckpointAccess::open_with_index(file, bytes, remote); });
}

void commit_rank_files(nb::handle path, const nb::bytes& metadata, nb::handle given) {
  const auto file = to_path(path);
  const std::string_view text(metadata.c_str(), metadata.size());
  const Remote remote = to_remote(path, given);
  interruptible([&] { detail::commit_rank_files(file, text, remote); });
}

}  // namespace

void bind_archives(nb::module_& module) {
  module.def("_save_archives", save_now<detail::save_archives>);
  module.def("_save_archives_async", save_later);
  module.def("_open_with_index", open_with_index, "path"_a, "index"_a, "remote"_a.none());
  module.def("_check_archive_path", at_path<detail::check_archive_path>, "path"_a,
             "remote"_a.none());
  module.def("_save_rank_file", save_now<detail::save_rank_file>);
  module.def("_commit_rank_files", commit_rank_files, "path"_a, "metadata"_a, "remote"_a.none());
}

}  // namespace tonnage::python
