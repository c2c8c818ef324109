// The public calls that open a checkpoint, and read parts of it.
#include <fmt/format.h>

#include <algorithm>
#include <tonnage/checkpoint.hpp>
#include <tonnage/interop/checkpoint_access.hpp>

#include "checkpoint/decoded.hpp"
#include "checkpoint/open.hpp"
#include "checkpoint/patterns.hpp"
#include "checkpoint/read.hpp"
#include "core/stream_state.hpp"
#include "formats/common.hpp"
#include "storage/operands.hpp"

namespace tonnage {
namespace {

namespace fs = std::filesystem;
using checkpoint::Contents;
using checkpoint::ReadBatch;

/// Gets the losses for each of the checkpoint's tensors, once all data has moved.
using Judge = std::function<void(std::span<const detail::ConversionLosses>)>;

/// Without a judge, nothing watches for losses.
void read_requests(const std::shared_ptr<const Contents>& contents,
                   std::span<const ReadRequest> requests, const ReadOptions& options,
                   const Judge& judge) {
  detail::refuse_capture(options.stream, "a read from a file");
  detail::Operands operands(options.stream);
  ReadBatch reading(contents, requests.size(), static_cast<bool>(judge));
  for (const auto& [name, dst, slice, rows] : requests) {
    const std::size_t tensor = contents->number_of(name);
    reading.add(tensor, operands.elements_of(detail::refer_to(dst)),
                elements_in_file(*contents, tensor, slice),
                rows ? std::optional(operands.read_indices(*rows)) : std::nullopt);
  }
  reading.plan();
  transfer::Meter meter(contents->name + ": the read", options.progress, reading.bytes());
  meter.start();
  reading.run({options.stream}, &meter, options.direct_io);
  if (judge) {
    judge(reading.losses());
  }
  meter.finish();
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path, const OpenOptions& options)
    : contents_(std::make_shared<const Contents>(checkpoint::open_checkpoint(path, options))) {
  if (options.on_warning) {
    const std::vector<std::string>& warnings = contents_->location.warnings;
    std::for_each(warnings.begin(), warnings.end(), options.on_warning);
  }
  if (options.dequantize) {
    contents_ = decoded(contents_);
  }
  if (options.only) {
    *this = detail::CheckpointAccess::select(*this, *options.only, true, options.on_warning);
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
  auto rows = options.rows ? std::optional(operands.read_indices(*options.rows)) : std::nullopt;
  const detail::Elements src = elements_in_file(*contents_, number, options.slice);
  Shape shape = src.layout.shape();
  if (rows && !shape.empty()) {
    shape[0] = rows->size();
  }
  const bool cuts_last_axis = options.slice && options.slice->axis + 1 == shape.size();
  if ((cuts_last_axis && options.slice->begin % encoding.block_elements != 0) ||
      (rows && shape.size() == 1 && encoding.block_elements != 1)) {
    throw ValueError(contents_->name + ": this read would break up the blocks of " +
                     std::string(encoding.name));
  }
  const Shape numbers =
      options.slice || rows ? encoding.shape_of_numbers(shape) : info.shape_of_numbers();
  const Array array(shape, options.dtype.value_or(info.dtype), options.device, options.stream);
  ReadBatch reading(contents_, 1, false);
  reading.add(number, operands.elements_of(&array), src, std::move(rows));
  reading.run({options.stream}, nullptr, false);
  return {array, numbers, encoding.converted_to(array.dtype())};
}

void Checkpoint::read(std::span<const ReadRequest> requests, const ReadOptions& options) const {
  const auto tell = [&](std::span<const detail::ConversionLosses> losses) {
    for (std::size_t tensor = 0; tensor < losses.size(); ++tensor) {
      if (losses[tensor].overflowed != 0) {
        options.on_overflow(tensors()[tensor].name);
      }
    }
  };
  read_requests(contents_, requests, options, options.on_overflow ? Judge(tell) : nullptr);
}

namespace detail {

Checkpoint CheckpointAccess::select(Checkpoint checkpoint, const std::vector<std::string>& only,
                                    bool force, const WarningHandler& on_warning) {
  for (const formats::LeftOut& other : checkpoint.contents_->left_out) {
    const TensorInfo named{other.name, {}, {}};
    if (other.kind == formats::LeftOut::Kind::entry &&
        checkpoint::match({&named, 1}, only).tensors[0]) {
      checkpoint.contents_->refuse(other);
    }
  }
  const checkpoint::Matches matches = checkpoint::match(checkpoint.tensors(), only);
  matches.check(checkpoint.contents_->name, "to select", force, on_warning);
  checkpoint.contents_ = narrowed(checkpoint.contents_, matches.tensors);
  return checkpoint;
}

Checkpoint CheckpointAccess::decode(const Checkpoint& checkpoint) {
  return Checkpoint(decoded(checkpoint.contents_));
}

std::size_t CheckpointAccess::stored_bytes(const Checkpoint& checkpoint) {
  std::size_t bytes = 0;
  for (std::size_t at = 0; at < checkpoint.tensors().size(); ++at) {
    const auto& weight = checkpoint.contents_->places[at].quantised;
    bytes += weight ? weight->stored_bytes() : checkpoint.tensors()[at].nbytes;
  }
  return bytes;
}

bool CheckpointAccess::has_metadata(const Checkpoint& checkpoint) {
  return checkpoint.contents_->has_metadata || !checkpoint.metadata().empty();
}

std::string CheckpointAccess::stamp(const Checkpoint& checkpoint) {
  std::string stamp;
  for (const io::SourcePtr& file : checkpoint.contents_->files()) {
    stamp += file->version() + ';';
  }
  return stamp;
}

std::vector<ConversionLosses> CheckpointAccess::read_watched(const Checkpoint& checkpoint,
                                                             std::span<const ReadRequest> requests,
                                                             const ReadOptions& options) {
  std::vector<ConversionLosses> found;
  read_requests(checkpoint.contents_, requests, options,
                [&](auto losses) { found.assign(losses.begin(), losses.end()); });
  return found;
}

void CheckpointAccess::read_boxes(const Checkpoint& checkpoint,
                                  std::span<const BoxRequest> requests) {
  Operands operands{Stream()};
  ReadBatch reading(checkpoint.contents_, requests.size(), false);
  for (const auto& [request, box] : requests) {
    const std::size_t tensor = checkpoint.contents_->number_of(request.name);
    Elements src = elements_in_file(*checkpoint.contents_, tensor, request.slice);
    for (std::size_t at = 0; at < box.size(); ++at) {
      const auto [begin, count, step] = box[at];
      const std::size_t length = at < src.layout.rank() ? src.layout[at].length : 0;
      if (at >= src.layout.rank() || step == 0 ||
          (count != 0 && (begin >= length || count - 1 > (length - 1 - begin) / step))) {
        throw IndexError(fmt::format("{}: a read goes outside axis {} of its tensor",
                                     checkpoint.contents_->name, at));
      }
      Axis& axis = src.layout[at];
      src.side.start = stepped(src.side.start, begin, axis.stride);
      axis = {count, count > 1 ? axis.stride * static_cast<std::ptrdiff_t>(step) : axis.stride};
    }
    src.size = src.layout.size();
    reading.add(tensor, operands.elements_of(refer_to(request.dst)), src,
                request.rows ? std::optional(operands.read_indices(*request.rows)) : std::nullopt);
  }
  reading.run({}, nullptr, false);
}

}  // namespace detail
}  // namespace tonnage
