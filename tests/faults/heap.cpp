// An `operator new` that can be made to fail.
#include <cstddef>
#include <cstdlib>
#include <new>

#include "faults/source.hpp"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

void* operator new(std::size_t bytes, std::align_val_t alignment) {
  void* data = nullptr;
  if (tonnage::test::must_fail(tonnage::test::Source::heap) ||
      posix_memalign(&data, static_cast<std::size_t>(alignment), bytes) != 0) {
    throw std::bad_alloc();
  }
  return data;
}

void* operator new(std::size_t bytes) {
  return operator new (bytes, std::align_val_t{alignof(std::max_align_t)});
}

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  try {
    return operator new(bytes);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void* operator new[](std::size_t bytes) { return operator new(bytes); }

void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*bytes*/) noexcept { std::free(data); }
void operator delete(void* data, std::align_val_t /*alignment*/) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(data);
}
void operator delete[](void* data) noexcept { std::free(data); }
void operator delete[](void* data, std::size_t /*bytes*/) noexcept { std::free(data); }

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
