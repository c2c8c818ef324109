// The public calls that open a checkpoint, and read parts of it.
#include <fmt/format.h>

#include <algorithm>
#include <tonnage/checkpoint.hpp>

#include "checkpoint/decoded.hpp"
#include "checkpoint/driver.hpp"
#include "checkpoint/open.hpp"
#include "checkpoint/patterns.hpp"
#include "core/stream_state.hpp"
#include "formats/common.hpp"
#include "io/source.hpp"
#include "storage/operands.hpp"

namespace tonnage {
namespace {

namespace fs = std::filesystem;
using checkpoint::Contents;
using checkpoint::Driver;

}  // namespace

Checkpoint::Checkpoint(const fs::path& path, const OpenOptions& options)
    : Checkpoint(checkpoint::open_checkpoint(path, options), options) {}

Checkpoint::Checkpoint(const Source& source, const OpenOptions& options)
    : Checkpoint(checkpoint::open_checkpoint(io::open_callers(source), options), options) {}

Checkpoint::Checkpoint(Contents&& opened, const OpenOptions& options)
    : contents_(std::make_shared<const Contents>(std::move(opened))) {
  if (options.on_warning) {
    const std::vector<std::string>& warnings = contents_->location.warnings;
    std::for_each(warnings.begin(), warnings.end(), options.on_warning);
  }
  if (options.dequantize) {
    contents_ = decoded(contents_);
  }
  if (options.only) {
    *this = select(*options.only, checkpoint::or_ignored(options.on_warning));
  }
}

const std::vector<TensorInfo>& Checkpoint::tensors() const& noexcept { return contents_->tensors; }

const TensorInfo& Checkpoint::tensor(std::string_view name) const& {
  return tensors()[contents_->number_of(name)];
}

const Metadata& Checkpoint::metadata() const& noexcept { return contents_->metadata; }

bool Checkpoint::contains(std::string_view name) const noexcept {
  return contents_->numbers.contains(name);
}

Metadata Checkpoint::metadata_types() const { return contents_->metadata_types; }

std::vector<std::pair<std::string, std::string>> Checkpoint::left_out() const {
  std::vector<std::pair<std::string, std::string>> all;
  for (const formats::LeftOut& each : contents_->left_out) {
    all.emplace_back(formats::as_utf8(each.name), each.what);
  }
  return all;
}

Array Checkpoint::read(std::string_view name, const TensorOptions& options) const {
  detail::refuse_capture(options.stream, "a read from a file");
  const std::size_t number = contents_->number_of(name);
  const TensorInfo& info = tensors()[number];
  const Encoding& encoding = info.encoding();
  detail::Operands operands(options.stream);
  const bool picks_rows = options.rows.has_value();
  const detail::Indices rows =
      picks_rows ? operands.read_indices(*options.rows) : detail::Indices();
  const detail::Elements src = elements_in_file(*contents_, number, options.slice);
  Shape shape = src.layout.shape();
  if (picks_rows && !shape.empty()) {
    shape[0] = rows.size();
  }
  const bool cuts_last_axis = options.slice && options.slice->axis + 1 == shape.size();
  if ((cuts_last_axis && options.slice->begin % encoding.block_elements != 0) ||
      (picks_rows && shape.size() == 1 && encoding.block_elements != 1)) {
    throw ValueError(contents_->name + ": this read would break up the blocks of " +
                     std::string(encoding.name));
  }
  const Shape numbers =
      options.slice || picks_rows ? encoding.shape_of_numbers(shape) : info.shape_of_numbers();
  const Array array(shape, options.dtype.value_or(info.dtype), options.device, options.stream);
  read({{info.name, array, options.slice,
         picks_rows ? std::optional<Operand>(Span(rows.data(), rows.size())) : std::nullopt}},
       {.stream = options.stream});
  return {array, numbers, encoding.converted_to(array.dtype())};
}

void Checkpoint::read(std::span<const ReadRequest> requests, const ReadOptions& options) const {
  if (requests.size() != 1 || options.stream || options.progress || options.on_read ||
      !checkpoint::read_without_plan(*contents_, requests[0])) {
    Driver(contents_, requests, options).run();
  }
}

Job Checkpoint::read_async(std::span<const ReadRequest> requests,
                           const ReadOptions& options) const {
  return Driver::start(std::make_shared<Driver>(contents_, requests, options));
}

Checkpoint Checkpoint::select(const std::vector<std::string>& only,
                              const WarningHandler& on_warning) const {
  const std::vector<bool> is_asked_for = checkpoint::match(contents_->left_out, only);
  for (std::size_t at = 0; at < is_asked_for.size(); ++at) {
    if (is_asked_for[at] && contents_->left_out[at].kind == formats::LeftOut::Kind::entry) {
      contents_->refuse(contents_->left_out[at]);
    }
  }
  const checkpoint::Matches matches = checkpoint::match(tensors(), only);
  matches.check(contents_->name, "to select", static_cast<bool>(on_warning), on_warning);
  return Checkpoint(narrowed(contents_, matches.tensors));
}

Checkpoint Checkpoint::dequantized() const { return Checkpoint(decoded(contents_)); }

std::size_t Checkpoint::stored_bytes() const {
  std::size_t bytes = 0;
  for (std::size_t at = 0; at < tensors().size(); ++at) {
    const auto& weight = contents_->places[at].quantised;
    bytes += weight ? weight->stored_bytes() : tensors()[at].nbytes;
  }
  return bytes;
}

bool Checkpoint::has_metadata() const noexcept {
  return contents_->has_metadata || !metadata().empty();
}

std::string Checkpoint::version() const {
  std::string versions;
  for (const io::SourcePtr& file : contents_->files()) {
    versions += file->version() + ';';
  }
  return versions;
}

}  // namespace tonnage
