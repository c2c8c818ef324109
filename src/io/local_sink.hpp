// A new local file as a sink.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "io/folder_writer.hpp"
#include "os/folder.hpp"
#include "os/pages.hpp"

namespace tonnage::io {

/// Leaves nothing behind unless it is published. Where the file system can't make a file without a
/// name, a kill leaves a hidden one. All its calls throw SystemError.
class LocalSink final : public Sink {
 public:
  /// `folder` must outlive the sink. A file `in_place` has its name at once.
  LocalSink(const os::Folder& folder, const NewFile& file, bool in_place);
  ~LocalSink() override;

  bool takes_any_order() const override { return !in_place_; }
  bool is_as_fast_as_memory() const override { return has_huge_pages_; }
  void write(std::uint64_t offset, std::string_view bytes) override;
  void fill(std::uint64_t offset, std::size_t size, const Filler& filler) override;
  void finish() override;

  /// Gives the file its name in one step, in place of any file or link that had it.
  void publish(const std::string& name);

 private:
  LocalSink(const os::Folder& folder, bool in_place) : folder_(folder), in_place_(in_place) {}
  int descriptor() const { return descriptor_.get(); }
  void create_unnamed(mode_t mode);
  void create_named(std::string name, int flags, mode_t mode);
  void set_size(std::uint64_t size);
  void check(bool succeeded, const char* what) const;

  const os::Folder& folder_;
  bool in_place_;
  std::string name_;
  std::string unpublished_;  // The file's entry before it is published, if it has one.
  os::Descriptor descriptor_;
  bool in_memory_ = false;
  os::OwnedPages mapping_;  // A tmpfs file's whole pages, until `finish`.
  bool has_huge_pages_ = false;
};

/// Whether the folder's file system can't rename a file, or can't write one out of order.
bool needs_writing_in_place(const os::Folder& folder);

}  // namespace tonnage::io
