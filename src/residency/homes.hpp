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
#include "residency/planner.hpp"

namespace tonnage::residency {

class Home {
 public:
  explicit Home(Weight weight);

  Need need() const;
  bool is_compressed() const { return packing && packing->is_lossless; }
  bool can_compress() const { return may_compress_ && !packing && dtype == DType::bfloat16; }
  /// Whether a copy from here is only queued on a stream, and needs no thread.
  bool is_queued(Device device) const;
  bool is_in_files() const { return !memory_; }
  bool is_pinned() const { return memory_ && memory_->device() == Device::pinned(); }
  /// The stored form's own memory, if it lies there whole.
  const Storage* storage_on(Device device) const;

  /// Writes the stored form to `dst`. An error names the weight's file. `meter` may be null.
  void fetch(const Span& dst, const transfer::Ordering& ordering, transfer::Meter* meter) const;

  /// Writes some rows of the numbers to `dst`, as `Residency::read` does.
  void read_rows(const Operand& dst, const Operand& rows, const Stream& stream) const;

  /// Gives each of the homes new memory from `allocator`, and fills it, with one read for each
  /// checkpoint. If `may_lack`, those for which there is no memory stay as they are.
  static void move(std::span<Home* const> homes, const std::shared_ptr<Allocator>& allocator,
                   bool may_lack);
  /// The same for homes in files, whose stored form becomes the lossless encoding on the way. Those
  /// that wouldn't shrink stay as they are.
  static void compress(std::span<Home* const> homes, Device device, std::size_t scratch_bytes,
                       const std::shared_ptr<Allocator>& allocator);

  std::string name;
  Shape shape;
  DType dtype{};
  /// Null for a plain weight.
  std::shared_ptr<const detail::Packing> packing;
  /// The size of the stored form, and the bytes that a fetch sends over the link.
  std::size_t bytes = 0;
  std::size_t link_bytes = 0;
  /// As in Weight.
  std::optional<std::size_t> expert_layer;
  bool is_table;

 private:
  detail::Elements elements_in(const Span& stored) const;
  void add_read(checkpoint::ReadBatch& batch, const Span& dst) const;
  static void fill(std::span<Home* const> homes, std::span<const Span> dsts);
  void settle_in(const Storage& stored);

  bool may_compress_;
  std::optional<View> memory_;
  /// Set if `memory_` is all of this storage, and is the stored form.
  std::optional<Storage> stored_;
  std::shared_ptr<const checkpoint::Contents> contents_;
  std::size_t tensor_ = 0;
};

}  // namespace tonnage::residency
