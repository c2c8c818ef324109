#include <fmt/format.h>

#include <algorithm>
#include <tonnage/checkpoint.hpp>

#include "core/overlap.hpp"
#include "core/stream_state.hpp"
#include "core/text.hpp"
#include "io/conversion.hpp"
#include "io/open.hpp"
#include "io/read.hpp"
#include "io/save.hpp"
#include "storage/opaque.hpp"
#include "storage/operands.hpp"
#include "transfer/transfer.hpp"

namespace tonnage {
namespace {

namespace fs = std::filesystem;

void check_request(const TensorInfo& tensor, const std::optional<Slice>& slice, const Span& dst) {
  const std::size_t size = io::elements_in(tensor, slice);
  if (size != dst.size()) {
    throw ValueError(
        fmt::format("the read of tensor {} has {} elements, but its destination has {}",
                    detail::quote(tensor.name), size, dst.size()));
  }
  if (dst.is_read_only()) {
    throw ValueError(
        fmt::format("the destination of tensor {} is read-only", detail::quote(tensor.name)));
  }
  if (tensor.opaque) {
    detail::refuse_converting(tensor.opaque, dst.dtype(), "tensor " + detail::quote(tensor.name));
  }
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path)
    : contents_(std::make_shared<const io::Contents>(io::open_checkpoint(path))) {}

const std::vector<TensorInfo>& Checkpoint::tensors() const& noexcept { return contents_->tensors; }

const TensorInfo& Checkpoint::tensor(std::string_view name) const& {
  return tensors()[contents_->number_of(name)];
}

const Metadata& Checkpoint::metadata() const& noexcept { return contents_->metadata; }

bool Checkpoint::contains(std::string_view name) const noexcept {
  return contents_->numbers.contains(name);
}

std::map<std::string, Array> Checkpoint::load(const LoadOptions& options) const {
  const io::Conversion conversion(options.dtype, options.keep);
  detail::refuse_capture(options.stream, "a load from a file");
  const Device device = detail::resolve(options.device);
  std::map<std::string, Array> arrays;
  std::vector<io::Read> reads;
  for (const TensorInfo& tensor : tensors()) {
    const Array array(tensor.shape, conversion.dtype_for(tensor), device, options.stream);
    arrays.emplace(tensor.name,
                   tensor.opaque ? Array::from_bytes(array.storage(), *tensor.opaque) : array);
    reads.push_back({reads.size(), std::nullopt, array.storage().span()});
  }
  io::read(*contents_, std::move(reads),
           {options.stream, options.progress, options.on_overflow, options.direct_io});
  return arrays;
}

void Checkpoint::read(std::span<const ReadRequest> requests, const ReadOptions& options) const {
  detail::refuse_capture(options.stream, "a read from a file");
  detail::Operands operands(options.stream);
  std::vector<io::Read> reads;
  std::vector<detail::SpanPair> pairs;
  const Span nothing(static_cast<const void*>(nullptr), 0, DType::uint8);
  for (const auto& [name, operand, slice] : requests) {
    reads.push_back({contents_->number_of(name), slice, operands.span_of(operand)});
    check_request(tensors()[reads.back().tensor], slice, reads.back().dst);
    pairs.push_back({reads.back().dst, nothing});
  }
  detail::refuse_overlaps(pairs, "request");
  io::read(*contents_, std::move(reads), options);
}

std::vector<fs::path> Checkpoint::save(const fs::path& path, const SaveOptions& options) const {
  detail::refuse_capture(options.stream, "a save");
  transfer::follow(Device::cpu(), options.stream);
  std::vector<std::size_t> bytes;
  for (const cpu::File& file : contents_->files) {
    bytes.push_back(file.size());
  }
  const io::Readers readers(*contents_, bytes, true);
  const auto origin = [&](std::size_t tensor, cpu::OverflowWatch* watch) {
    return readers.origin(tensor, std::nullopt, watch);
  };
  return io::save(path, tensors(), origin, contents_.get(), options);
}

std::map<std::string, Array> load(const fs::path& path, const LoadOptions& options) {
  return Checkpoint(path).load(options);
}

std::vector<fs::path> save(const fs::path& path, const std::map<std::string, Array>& arrays,
                           const SaveOptions& options) {
  detail::refuse_capture(options.stream, "a save");
  detail::Operands operands(options.stream);
  std::vector<TensorInfo> tensors;
  std::vector<Span> spans;
  std::vector<Device> devices;
  for (const auto& [name, array] : arrays) {
    tensors.push_back({name, array.dtype(), array.shape(), array.nbytes(), array.opaque()});
    spans.push_back(operands.span_of(array.storage()));
    if (std::count(devices.begin(), devices.end(), array.device()) == 0) {
      devices.push_back(array.device());
    }
  }
  for (const Device device : devices) {
    transfer::follow(device, options.stream);
  }
  const auto origin = [&](std::size_t tensor, cpu::OverflowWatch* watch) {
    return io::Origin{transfer::Source(spans[tensor], watch)};
  };
  return io::save(path, tensors, origin, nullptr, options);
}

}  // namespace tonnage
