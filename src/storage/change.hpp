#pragma once

#include <memory>

#include "storage/body.hpp"

namespace tonnage::detail {

/// The right to change a storage's size or memory, which one call has at a time. Its refusals are
/// StateErrors.
class Change : Immovable {
 public:
  /// `verb` and `remedy` are for messages: what the call does, and how to get past a view.
  Change(StorageBody& body, const char* verb, const char* remedy);
  ~Change();

  /// Keeps every other user out. `own_leases` are the caller's.
  void exclude(std::ptrdiff_t own_leases = 0);
  /// Copies the leading elements, as many as `size` allows, and gives the storage that block.
  void move_to(std::unique_ptr<memory::Block> block, std::size_t size, const Stream& stream);

 private:
  [[noreturn]] void refuse(const std::string& what) const;

  StorageBody& body_;
  const char* verb_;
  const char* remedy_;
  std::optional<std::ptrdiff_t> excluded_but_;
  std::unique_ptr<memory::Block> block_;  // The old one is freed after the storage is usable again.
};

}  // namespace tonnage::detail
