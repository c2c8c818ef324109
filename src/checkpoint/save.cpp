// The public saves: of a checkpoint, and of arrays or archives, at once or in the background.
#include <tonnage/checkpoint.hpp>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/saves.hpp>
#include <tonnage/interop/urls.hpp>

#include "checkpoint/open_sources.hpp"
#include "checkpoint/pipeline_saving.hpp"
#include "checkpoint/saving.hpp"
#include "core/stream_state.hpp"
#include "formats/common.hpp"
#include "os/paths.hpp"
#include "storage/operands.hpp"
#include "transfer/job.hpp"

namespace tonnage {
namespace {

namespace fs = std::filesystem;
using checkpoint::ArchiveFile;
using checkpoint::Lifetime;
using checkpoint::SavedElements;
using checkpoint::SaveRequest;
using checkpoint::Saving;
using NamedOperands = std::map<std::string, Operand>;

/// By default, a snapshot takes at most this fraction of the host's spare memory.
constexpr std::size_t snapshot_share = 4;

/// The arrays of one save, held still and ready for its stream.
struct SavedArrays {
  SavedArrays(const NamedOperands& arrays, const Stream& stream) : operands(stream) {
    detail::refuse_capture(stream, "a save");
    for (const auto& [name, operand] : arrays) {
      add(name, operand, Lifetime::of_the_call);
    }
  }

  SavedArrays(std::span<const detail::Archive> given, std::size_t alignment, bool is_blocking)
      : operands(Stream()), archives(std::make_shared<ArchiveFile>(given, alignment, is_blocking)) {
    for (const auto& [bytes, lifetime, run] : archives->take_pieces()) {
      add(std::to_string(tensors.size()), bytes, lifetime);
      if (run.size() != 0) {
        elements.back().emplace(transfer::in_file(0, run.begin, DType::uint8), bytes.encoding(),
                                Layout{{run.size(), 1}}, false);
        tensors.back().shape = {tensors.back().nbytes = run.size()};
      }
    }
  }

  void add(const std::string& name, const Operand& operand, Lifetime lifetime) {
    const detail::Elements& each =
        *elements.emplace_back(operands.elements_of(detail::refer_to(operand)));
    const Array* const array = std::get_if<Array>(&operand);
    const Shape shape = each.has_shape ? each.layout.shape() : Shape{each.size};
    tensors.push_back(formats::describe_tensor(
        name, *each.encoding,
        array != nullptr ? array->shape_of_numbers() : each.encoding->shape_of_numbers(shape)));
    lifetimes.push_back(lifetime);
  }

  detail::Operands operands;
  std::shared_ptr<ArchiveFile> archives;
  std::vector<TensorInfo> tensors;
  SavedElements elements;
  std::vector<Lifetime> lifetimes;
};

detail::SaveResult write_and_commit(Saving& saving, const SavedElements& elements) {
  transfer::Meter meter(saving.what(), saving.options().progress, saving.source_bytes());
  meter.start();
  saving.write(elements, {{saving.options().stream}, &meter});
  return saving.commit(meter);
}

std::vector<fs::path> save_at_once(const fs::path& path, SavedArrays& saved,
                                   const SaveRequest& request) {
  Saving saving(path, std::move(saved.tensors), nullptr, request, saved.archives);
  return write_and_commit(saving, saved.elements).files;
}

/// The job may outlive a change of the current folder, so it has an absolute path.
SaveJob start_save(const fs::path& path, SavedArrays& saved, const SaveRequest& options,
                   const detail::ArchiveOptions& more) {
  const auto saving = std::make_shared<Saving>(
      path.empty() || detail::is_url(path) ? path : os::absolute_path(path),
      std::move(saved.tensors), nullptr, options, saved.archives);
  const checkpoint::SnapshotBudget budget{
      options.budget.value_or(SIZE_MAX),
      options.budget ? *options.budget : detail::spare_host_bytes() / snapshot_share,
      more.gpu_budgets, saving->writes_as_fast_as_memory()};
  auto snapshot =
      std::make_shared<checkpoint::Snapshot>(std::move(saved.elements), std::move(saved.lifetimes),
                                             saving->required_order(), budget, options.stream);
  transfer::Meter meter(saving->what(), options.progress, saving->source_bytes());
  meter.start();
  saving->write(snapshot->take(Lifetime::of_the_call), {{options.stream}, &meter});

  transfer::Preparation preparation = snapshot->prepare_for_lent();
  const auto files = std::make_shared<std::vector<fs::path>>();
  const JobProgress so_far{meter.done(), saving->source_bytes()};
  auto write_the_rest = [saving, snapshot = std::move(snapshot), files, so_far,
                         on_copied = more.on_copied](const transfer::Report& to_job) mutable {
    const transfer::Report report = transfer::report_to_both(to_job, saving->options().progress);
    transfer::Meter rest(saving->what(), report, so_far.total, so_far.done);
    transfer::Context context({.is_detached = true});
    // The program goes on meanwhile, and a thread that launches kernels must not wait for a core.
    context.max_threads = os::thread_count() - os::thread_count() / 4;
    snapshot->copy_lent(context);
    context.meter = &rest;
    saving->write(snapshot->take(Lifetime::lent), context);
    if (on_copied) {
      on_copied();
    }
    saving->write(snapshot->take(Lifetime::of_the_job), context);
    snapshot.reset();
    *files = saving->commit(rest).files;
  };
  return {transfer::start_job({saving->what(), std::move(preparation), so_far, saving->identity()},
                              std::move(write_the_rest)),
          files};
}

SaveJob save_in_background(const fs::path& path, SavedArrays& saved, const SaveRequest& options,
                           const detail::ArchiveOptions& more) {
  const SaveJob job = [&]() -> SaveJob {
    try {
      return start_save(path, saved, options, more);
    } catch (const SystemError&) {
      return {detail::failed_save(os::checked_name(path)), nullptr};
    }
  }();
  job.report_to(options.on_warning);
  return job;
}

SaveRequest request_for(const detail::ArchiveOptions& options) {
  SaveRequest request{{.progress = options.progress,
                       .force = options.force,
                       .on_warning = options.on_warning,
                       .budget = options.budget,
                       .remote = options.remote}};
  request.is_drop_in = true;
  request.format = &ArchiveFile::format;
  request.like = options.like;
  return request;
}

SaveRequest request_for_file(const SaveOptions& options, bool has_metadata) {
  SaveRequest request{options};
  request.is_drop_in = true;
  request.has_metadata = has_metadata;
  request.format = &formats::default_format();
  return request;
}

/// `target` is a path or a Sink.
template <class PathOrSink>
detail::SaveResult save_contents(const checkpoint::Contents& contents, const PathOrSink& target,
                                 const SaveRequest& options) {
  detail::refuse_capture(options.stream, "a save");
  if (contents.whole && contents.tensors.empty()) {
    throw ValueError(contents.name + ": no tensor is selected, so there is nothing to save");
  }
  detail::check_keep(contents.name, contents.all_tensors(), options.keep, options.force,
                     options.on_warning);
  checkpoint::ReadRanges ranges(contents);
  SavedElements elements;
  for (std::size_t at = 0; at < contents.tensors.size(); ++at) {
    ranges.add(*elements.emplace_back(elements_in_file(contents, at)));
  }
  const checkpoint::OpenSources sources(ranges, true, io::Checks::all);
  const auto run = [&](auto&& saving) {
    transfer::Meter meter(saving.what(), options.progress, saving.source_bytes());
    meter.start();
    saving.write(elements, {{options.stream}, &meter, sources.all()});
    sources.finish();
    return saving.commit(meter);
  };
  if (!contents.all().models.empty()) {
    if (const checkpoint::Target folder = checkpoint::choose_target(target, options, &contents);
        folder.form == checkpoint::Target::Form::folder) {
      return run(checkpoint::PipelineSaving(folder, contents, options));
    }
  }
  return run(Saving(target, contents.tensors, &contents, options));
}

}  // namespace

std::vector<fs::path> Checkpoint::save(const fs::path& path, const SaveOptions& options) const {
  return save_contents(*contents_, path, {options}).files;
}

void Checkpoint::save(const Sink& sink, const SaveOptions& options) const {
  save_contents(*contents_, sink, {options});
}

detail::SaveResult detail::convert(const Checkpoint& checkpoint, const fs::path& path,
                                   const SaveOptions& options) {
  SaveRequest request{options};
  request.protects_others = true;
  return save_contents(*CheckpointAccess::contents_of(checkpoint), path, request);
}

std::vector<fs::path> detail::save(const fs::path& path, const NamedOperands& arrays,
                                   const SaveOptions& options) {
  SavedArrays saved(arrays, options.stream);
  return save_at_once(path, saved, {options});
}

void detail::save(const Sink& sink, const NamedOperands& arrays, const SaveOptions& options) {
  SavedArrays saved(arrays, options.stream);
  Saving saving(sink, std::move(saved.tensors), nullptr, {options});
  write_and_commit(saving, saved.elements);
}

void detail::save_file(const fs::path& path, const NamedOperands& arrays,
                       const SaveOptions& options, bool has_metadata) {
  SavedArrays saved(arrays, options.stream);
  save_at_once(path, saved, request_for_file(options, has_metadata));
}

SaveJob detail::save_file_async(const fs::path& path, const NamedOperands& arrays,
                                const SaveOptions& options, bool has_metadata,
                                const std::map<int, std::size_t>& gpu_budgets) {
  SavedArrays saved(arrays, options.stream);
  return save_in_background(path, saved, request_for_file(options, has_metadata),
                            {.gpu_budgets = gpu_budgets});
}

SaveJob detail::save_async(const fs::path& path, const NamedOperands& arrays,
                           const SaveOptions& options) {
  SavedArrays saved(arrays, options.stream);
  return save_in_background(path, saved, {options}, {});
}

std::vector<std::size_t> detail::save_archives(const fs::path& path,
                                               std::span<const Archive> archives,
                                               const ArchiveOptions& options) {
  SavedArrays saved(archives, options.alignment, true);
  save_at_once(path, saved, request_for(options));
  return saved.archives->archive_sizes();
}

SaveJob detail::save_archives_async(const fs::path& path, std::span<const Archive> archives,
                                    const ArchiveOptions& options) {
  SavedArrays saved(archives, options.alignment, false);
  return save_in_background(path, saved, request_for(options), options);
}

void detail::check_archive_path(const fs::path& path, const Remote& remote) {
  checkpoint::choose_target(path, request_for({.remote = remote}), nullptr);
}

std::vector<fs::path> save(const fs::path& path, const std::map<std::string, Array>& arrays,
                           const SaveOptions& options) {
  return detail::save(path, {arrays.begin(), arrays.end()}, options);
}

void save(const Sink& sink, const std::map<std::string, Array>& arrays,
          const SaveOptions& options) {
  detail::save(sink, {arrays.begin(), arrays.end()}, options);
}

SaveJob save_async(const fs::path& path, const std::map<std::string, Array>& arrays,
                   const SaveOptions& options) {
  return detail::save_async(path, {arrays.begin(), arrays.end()}, options);
}

}  // namespace tonnage
