#include "simulated/memory.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>
#include <tonnage/error.hpp>

#include "cpu/pages.hpp"

namespace tonnage::simulated {
namespace {

[[noreturn]] void violation(const std::string& what) {
  ADD_FAILURE() << what;
  throw DeviceError("simulated: " + what);
}

}  // namespace

void* Memory::allocate(std::size_t bytes, int device) {
  if (bytes > capacity || used_bytes(device) > capacity - bytes) {
    return nullptr;
  }
  std::byte* const data = cpu::map_pages(bytes);
  EXPECT_EQ(mprotect(data, bytes, PROT_NONE), 0);
  std::byte* const backing = cpu::map_pages(bytes);
  std::memset(backing, 0xCD, std::min<std::size_t>(bytes, 1 << 20));
  ranges_.emplace(data, Range{bytes, Device::cuda(device), backing});
  return data;
}

void Memory::deallocate(void* data) {
  const auto range = ranges_.extract(static_cast<std::byte*>(data));
  if (!range || !range.mapped().device.is_cuda()) {
    violation("freed memory that is not allocated");
  }
  cpu::unmap_pages(data, range.mapped().bytes);
  cpu::unmap_pages(range.mapped().backing, range.mapped().bytes);
}

void Memory::pin(void* data, std::size_t bytes) {
  auto* const first = static_cast<std::byte*>(data);
  const auto below = ranges_.lower_bound(first + bytes - 1);
  if (below != ranges_.end() && below->first + below->second.bytes > first) {
    throw DeviceError("simulated: part of this memory is pinned already");
  }
  ranges_.emplace(first, Range{bytes, Device::pinned(), first});
}

void Memory::unpin(void* data) {
  const auto range = ranges_.extract(static_cast<std::byte*>(data));
  if (!range || range.mapped().device != Device::pinned()) {
    violation("unpinned memory that is not pinned");
  }
}

Span Memory::backing(const Span& span) const {
  const auto* const data = static_cast<const std::byte*>(span.data());
  if (span.device() == Device::cpu()) {
    return {const_cast<std::byte*>(data), span.size(), span.dtype()};
  }
  const auto found = ranges_.lower_bound(data);
  if (found == ranges_.end() || found->second.device != span.device() ||
      data + span.nbytes() > found->first + found->second.bytes) {
    violation("work reached memory that is not allocated on " + span.device().name());
  }
  return {found->second.backing + (data - found->first), span.size(), span.dtype()};
}

std::size_t Memory::bytes_on(Device device) const {
  std::size_t total = 0;
  for (const auto& [data, range] : ranges_) {
    total += range.device == device ? range.bytes : 0;
  }
  return total;
}

std::size_t Memory::used_bytes(int device) const { return bytes_on(Device::cuda(device)); }
std::size_t Memory::pinned_bytes() const { return bytes_on(Device::pinned()); }

}  // namespace tonnage::simulated
