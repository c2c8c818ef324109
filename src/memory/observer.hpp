#pragma once

#include <tonnage/wrappers.hpp>

namespace tonnage::memory {

/// A wrapper that is told of each block as it comes and goes, whichever call caused that.
template <class Wrapper>
class Observer : public Wrapper {
 public:
  using Wrapper::Wrapper;

  void* allocate(std::size_t bytes, const Stream& stream) final {
    return noting(Wrapper::allocate(bytes, stream), bytes);
  }

  void* allocate_growable(std::size_t bytes, std::size_t max_bytes, const Stream& stream) final {
    return noting(Wrapper::allocate_growable(bytes, max_bytes, stream), bytes);
  }

  bool grow(void* data, std::size_t bytes, std::size_t new_bytes, const Stream& stream) final {
    const bool grown = Wrapper::grow(data, bytes, new_bytes, stream);
    if (grown) {
      changed(data, bytes, new_bytes);
    }
    return grown;
  }

  void deallocate(void* data, std::size_t bytes, const Stream& stream) noexcept final {
    changed(data, bytes, 0);  // First, or another thread could be given the address before this.
    Wrapper::deallocate(data, bytes, stream);
  }

 private:
  /// A size of 0 is no block.
  virtual void changed(void* data, std::size_t bytes, std::size_t new_bytes) noexcept = 0;

  void* noting(void* data, std::size_t bytes) {
    if (data != nullptr) {
      changed(data, 0, bytes);
    }
    return data;
  }
};

}  // namespace tonnage::memory
