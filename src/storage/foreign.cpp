// Storages over memory that came from elsewhere: adopted, borrowed, or mapped from a file.
#include <fmt/format.h>

#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>

#include "core/stream_state.hpp"
#include "io/local_source.hpp"
#include "memory/defaults.hpp"
#include "storage/body.hpp"
#include "transfer/run.hpp"

namespace tonnage {
namespace {

using detail::StorageBody;

/// `allocator` serves clones and resizes, and without a deleter gets the memory.
std::shared_ptr<StorageBody> foreign_body(const Span& memory, std::shared_ptr<Allocator> allocator,
                                          std::function<void(void*)> deleter,
                                          const Stream& stream) {
  if (!memory.is_contiguous()) {
    throw ValueError("a storage's memory must be contiguous, and this span has gaps");
  }
  auto body = std::make_shared<StorageBody>(memory.dtype(), memory.device());
  body->block = std::make_unique<memory::Block>(std::move(allocator), 0, stream);
  if (body->block->device() != memory.device()) {
    throw ValueError(fmt::format("the memory is on {}, but its allocator is for {}",
                                 memory.device().name(), body->block->device().name()));
  }
  body->block->adopt(memory, std::move(deleter), stream);
  body->data = body->block->data();
  body->size = memory.size();
  body->read_only = memory.is_read_only();
  body->fixed_as = memory.is_read_only() ? "read-only memory" : nullptr;
  return body;
}

Storage load_range(const std::filesystem::path& path, const os::FileRange& range,
                   const MapOptions& options) {
  if (options.shared) {
    throw ValueError(fmt::format("{}: a shared mapping must be on cpu, not on {}",
                                 detail::printable(path.native()), options.device.name()));
  }
  detail::refuse_capture(options.stream, "a load from a file");
  const io::SourcePtr file = io::open_local(path);
  Storage storage(os::size_within(*file->local_file(), range), range.dtype, options.device,
                  options.stream);
  const detail::Elements src(transfer::in_file(0, range.offset, range.dtype),
                             Encoding::of(range.dtype), {{storage.size(), 1}}, false);
  io::Demand demand;
  demand.add(src, storage.nbytes());
  transfer::Batch batch;
  batch.add(detail::Elements(storage.span()), src);
  transfer::run(transfer::plan_here(std::move(batch)),
                {{options.stream}, nullptr, {{src.side.file, file->will_need(demand, {})}}});
  file->check_unchanged();
  return storage;
}

}  // namespace

Storage Storage::adopt(const Span& memory, std::function<void(void*)> deleter,
                       const Stream& stream) {
  if (!deleter) {
    throw ValueError("adopted memory needs a deleter; to keep it yourself, borrow it");
  }
  return Storage(foreign_body(memory, memory::borrow_default_allocator(memory.device()),
                              std::move(deleter), stream));
}

Storage Storage::adopt(const Span& memory, std::shared_ptr<Allocator> allocator,
                       const Stream& stream) {
  if (!allocator) {
    throw ValueError("a storage's allocator can't be null");
  }
  return Storage(foreign_body(memory, std::move(allocator), nullptr, stream));
}

Storage Storage::borrow(const Span& memory, const Stream& stream) {
  Storage storage = adopt(
      memory, [](void*) {}, stream);
  storage.body_->fixed_as = "borrowed memory";
  return storage;
}

Storage Storage::map_file(const std::filesystem::path& path, DType dtype,
                          const MapOptions& options) {
  const os::FileRange range{dtype, options.offset, options.size};
  if (options.device != Device::cpu()) {
    return load_range(path, range, options);
  }
  const auto mapping = std::make_shared<os::Mapping>(path, range, options.shared);
  const auto shared = options.shared ? memory::shared_file(mapping) : nullptr;
  Storage storage = adopt(mapping->span(), [mapping, shared](void*) {});
  storage.body_->fixed_as = "a mapped file";
  storage.body_->shared = shared.get();
  mapping->keep_file();
  return storage;
}

void Storage::flush() const {
  if (!is_shared()) {
    throw StateError("only a shared mapping has a file to flush to");
  }
  detail::Lease::owner_of(*this).shared.load()->flush();
}

}  // namespace tonnage
