// Memory that other processes reach by a file descriptor. It lasts until the last descriptor and
// the last mapping are gone, so nothing outlives a kill.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <tonnage/device.hpp>

#include "os/mapping.hpp"

namespace tonnage::memory {

class Shared : public std::enable_shared_from_this<Shared>, detail::Immovable {
 public:
  virtual ~Shared() = default;

  /// The bytes that are mapped here.
  virtual Span span() const = 0;
  /// Where those begin behind the descriptor.
  virtual std::uint64_t offset() const { return 0; }
  /// It is open while this lives.
  virtual int descriptor() const = 0;
  virtual void flush() const {}

  /// A random number that names this memory in every process. From the first call on,
  /// `open_shared` finds it here.
  std::uint64_t publish() const;

 private:
  friend std::shared_ptr<const Shared> open_shared(std::uint64_t name, Device device,
                                                   int descriptor, std::uint64_t offset,
                                                   std::size_t bytes);
  mutable std::uint64_t name_ = 0;
};

/// A GPU has its index.
std::shared_ptr<const Shared> new_shared(Device device, std::size_t bytes);

/// Maps what another's `publish`, `descriptor`, `offset` and `span` describe, unless it is mapped
/// here already: one address for each byte lets copies see overlaps. The descriptor stays the
/// caller's.
std::shared_ptr<const Shared> open_shared(std::uint64_t name, Device device, int descriptor,
                                          std::uint64_t offset, std::size_t bytes);

/// `mapping` is a shared one.
std::shared_ptr<const Shared> shared_file(std::shared_ptr<const os::Mapping> mapping);

}  // namespace tonnage::memory
