// Where each weight is kept while the device hasn't it, and how it comes from there.
//
// What moves is a weight's **stored form**: its packed block, or else its numbers in row-major
// order and in their final dtype. So a home in memory is fetched by one copy, and a home in a
// checkpoint by one read.
#pragma once

#include <span>
#include <tonnage/residency.hpp>

#include "checkpoint/read.hpp"
#include "encodings/packing.hpp"

namespace tonnage::residency {

class Home {
 public:
  explicit Home(Weight weight);

  /// Whether a copy from here is only queued on a stream, and needs no thread.
  bool is_queued(Device device) const;
  bool is_in_files() const { return !memory_; }
  bool is_pinned() const { return memory_ && memory_->device() == Device::pinned(); }
  /// The stored form's own memory, if it lies there whole.
  const Storage* storage_on(Device device) const;

  /// Writes the stored form to `dst`. An error names the weight's file. `meter` may be null.
  void fetch(const Storage& dst, const transfer::Ordering& ordering, transfer::Meter* meter) const;

  /// Gives each of the homes new memory from `allocator`, and fills it, with one read for each
  /// checkpoint. If `may_lack`, those for which there is no memory stay as they are.
  static void move(std::span<Home* const> homes, const std::shared_ptr<Allocator>& allocator,
                   bool may_lack);

  std::string name;
  Shape shape;
  DType dtype{};
  /// Null for a plain weight.
  std::shared_ptr<const detail::Packing> packing;
  /// The size of the stored form.
  std::size_t bytes = 0;

 private:
  detail::Elements elements_in(const Storage& stored) const;
  void add_read(checkpoint::ReadBatch& batch, const Storage& dst) const;
  void settle_in(const Storage& stored);

  std::optional<View> memory_;
  /// Set if `memory_` is all of this storage, and is the stored form.
  std::optional<Storage> stored_;
  std::shared_ptr<const checkpoint::Contents> contents_;
  std::size_t tensor_ = 0;
};

}  // namespace tonnage::residency
