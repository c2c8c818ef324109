#include "storage/compress.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/wait_hook.hpp>
#include <tonnage/pool.hpp>

#include "core/profiled.hpp"
#include "core/stream_state.hpp"
#include "cpu/lossless.hpp"
#include "encodings/packing.hpp"
#include "encodings/table.hpp"
#include "memory/defaults.hpp"
#include "os/waiting.hpp"
#include "transfer/order.hpp"

namespace tonnage {
namespace detail {
namespace {

/// Neighbouring tensors, and the range of the scratch that holds them.
struct CompressionBatch {
  std::size_t first = 0;
  std::size_t count = 0;
  std::size_t begin = 0;
  std::size_t end = 0;

  bool overlaps(const CompressionBatch& other) const {
    return begin < other.end && other.begin < end;
  }
};

constexpr std::size_t scratch_alignment = 256;

/// In the scratch, a tensor's headers follow its numbers.
std::size_t scratch_for_numbers(std::size_t size) {
  return round_up(byte_size(size, DType::bfloat16), scratch_alignment);
}

std::size_t scratch_for_tensor(std::size_t size) {
  return scratch_for_numbers(size) +
         round_up(lossless::blocks_for(size) * sizeof(lossless::Header), scratch_alignment);
}

/// Batches take turns in the scratch's halves. A tensor that is larger than a half is a batch of
/// its own, at the scratch's start.
std::vector<CompressionBatch> plan_compression(std::span<const std::size_t> sizes,
                                               std::size_t scratch_bytes) {
  const std::size_t half = scratch_bytes / 2 / scratch_alignment * scratch_alignment;
  std::vector<CompressionBatch> batches;
  for (std::size_t at = 0; at < sizes.size(); ++at) {
    const std::size_t bytes = scratch_for_tensor(sizes[at]);
    if (batches.empty() || batches.back().end - batches.back().begin + bytes > half) {
      const bool is_second = !batches.empty() && batches.back().end <= half && bytes <= half;
      batches.push_back({at, 0, is_second ? half : 0, is_second ? half : 0});
    }
    ++batches.back().count;
    batches.back().end += bytes;
  }
  return batches;
}

bool is_worth_compressing(std::size_t size, std::uint64_t escape_words) {
  const std::size_t plain = byte_size(size, DType::bfloat16);
  return size != 0 && escape_words <= lossless::max_escape_words &&
         lossless::encoded_bytes(size, escape_words) <= plain - divide_up(plain, 16);
}

/// The steps of one call. One batch may be stored while another is filled and measured.
class Compressor : detail::Immovable {
 public:
  Compressor(std::span<const Shape> shapes, Device device, std::size_t scratch_bytes)
      : shapes_(shapes), device_(device), results_(shapes.size()) {
    std::vector<std::size_t> sizes;
    for (const Shape& shape : shapes) {
      sizes.push_back(Layout::row_major(shape).size());
    }
    batches_ = plan_compression(sizes, scratch_bytes);
    const std::size_t bytes =
        std::max(scratch_alignment, std::ranges::max(batches_, {}, &CompressionBatch::end).end);
    const bool is_on_gpu = device.is_cuda();
    scratch_ = Storage(
        bytes, DType::uint8,
        is_on_gpu ? cuda_malloc_allocator(device) : Pool::create(device, {.max_cached_bytes = 0}));
    escape_words_ = Storage(shapes.size(), DType::uint64,
                            memory::scratch_allocator(is_on_gpu ? Device::pinned() : device));
    for (const CompressionBatch& batch : batches_) {
      std::uintptr_t start = address(scratch_.data()) + batch.begin;
      for (const std::size_t size : std::span(sizes).subspan(batch.first, batch.count)) {
        sources_.push_back(
            {reinterpret_cast<const std::uint16_t*>(pointer_to(start)), size,
             reinterpret_cast<lossless::Header*>(pointer_to(start + scratch_for_numbers(size)))});
        numbers_.emplace_back(pointer_to(start), size, DType::bfloat16, device);
        start += scratch_for_tensor(size);
      }
    }
    if (is_on_gpu) {
      backend().load_kernels(device.index());
      measuring_ = Stream(device);
      storing_ = Stream(device);
    }
  }
  /// After an exception, kernels may still be using the memory.
  ~Compressor() {
    attempt([&] { transfer::wait_for(measuring_); });
    attempt([&] { transfer::wait_for(storing_); });
  }

  std::vector<std::optional<Packed>> run(const FillBatch& fill,
                                         const std::shared_ptr<Allocator>& homes) {
    os::Crew side;
    CompressionBatch stored;
    for (const CompressionBatch& batch : batches_) {
      const Profiled scope("compress", batch.end - batch.begin);
      WaitHook::poll();
      if (batch.overlaps(stored)) {
        side.wait_for_at_most(0);
      }
      fill(batch.first, std::span(numbers_).subspan(batch.first, batch.count));
      measure(batch);
      side.wait_for_at_most(0);
      const auto store_it = [this, &homes, batch] { store(batch, homes); };
      if (!device_.is_cuda() || &batch == &batches_.back() ||
          !attempt([&] { side.start(store_it); })) {
        store_it();
      }
      stored = batch;
    }
    return std::move(results_);
  }

 private:
  void measure(const CompressionBatch& batch) {
    for (std::size_t at = batch.first; at < batch.first + batch.count; ++at) {
      escape_words(at) = 0;
      if (!is_worth_compressing(sources_[at].size, 0)) {
        continue;
      }
      if (device_.is_cuda()) {
        backend().measure_lossless(sources_[at], &escape_words(at), native(measuring_));
      } else {
        escape_words(at) = cpu::measure_lossless(sources_[at]);
      }
    }
    transfer::wait_for(measuring_);
  }

  /// A GPU encodes each tensor while the next one's home is being pinned.
  void store(const CompressionBatch& batch, const std::shared_ptr<Allocator>& homes) {
    for (std::size_t at = batch.first; at < batch.first + batch.count; ++at) {
      const lossless::Source& source = sources_[at];
      if (!is_worth_compressing(source.size, escape_words(at))) {
        continue;
      }
      const std::size_t bytes = lossless::encoded_bytes(source.size, escape_words(at));
      Storage home;
      try {
        home = Storage(bytes, DType::uint8, homes);
      } catch (const OutOfMemoryError&) {
        continue;
      }
      results_[at].emplace(
          home, std::make_shared<Packing>(Packing{.shape = shapes_[at],
                                                  .dtype = DType::bfloat16,
                                                  .encoding = codecs::bf16_lossless.encoding.name,
                                                  .bytes = bytes,
                                                  .stored_bytes = bytes,
                                                  .is_lossless = true}));
      auto* const dst = static_cast<std::uint8_t*>(home.data());
      device_.is_cuda() ? backend().encode_lossless(source, {dst, bytes}, native(storing_))
                        : cpu::encode_lossless(source, dst);
    }
    transfer::wait_for(storing_);
  }

  std::uint64_t& escape_words(std::size_t tensor) {
    return static_cast<std::uint64_t*>(escape_words_.data())[tensor];
  }

  std::span<const Shape> shapes_;
  Device device_;
  std::vector<CompressionBatch> batches_;
  Storage scratch_;
  /// These four have an element for each tensor.
  Storage escape_words_;
  std::vector<lossless::Source> sources_;
  std::vector<Span> numbers_;
  std::vector<std::optional<Packed>> results_;
  Stream measuring_;
  Stream storing_;
};

}  // namespace

std::vector<std::optional<Packed>> compress(std::span<const Shape> shapes, const FillBatch& fill,
                                            Device device, std::size_t scratch_bytes,
                                            const std::shared_ptr<Allocator>& homes) {
  device = device.is_cuda() ? resolve(device) : Device::cpu();
  if (device.is_cuda() ? homes->device() != Device::pinned() : homes->device().is_cuda()) {
    throw ValueError(fmt::format("{} can't write compressed weights to memory on {}", device.name(),
                                 homes->device().name()));
  }
  if (shapes.empty()) {
    return {};
  }
  return Compressor(shapes, device, scratch_bytes).run(fill, homes);
}

}  // namespace detail

std::vector<std::optional<Packed>> compress(std::span<const View> tensors, Device device,
                                            std::size_t scratch_bytes) {
  std::vector<Shape> shapes;
  for (const View& tensor : tensors) {
    if (&tensor.encoding() != &Encoding::of(DType::bfloat16)) {
      throw TypeError(fmt::format("compress takes bfloat16, and tensor {} holds {}", shapes.size(),
                                  tensor.encoding().name));
    }
    shapes.push_back(tensor.shape());
  }
  const auto fill = [&](std::size_t first, std::span<const Span> dsts) {
    std::vector<Copy> copies;
    for (const Span& dst : dsts) {
      copies.push_back({dst, tensors[first + copies.size()]});
    }
    copy_many(copies);
  };
  const Device home = device.is_cuda() ? Device::pinned() : Device::cpu();
  return detail::compress(shapes, fill, device, scratch_bytes, default_pool(home));
}

}  // namespace tonnage
