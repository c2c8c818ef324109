// Lets saves to one folder take turns, on one host or on several.
//
// A turn is an `flock` on the folder, and another on a hidden file in it. The first is what other
// programs can take too. The second is needed because NFS keeps a folder's locks on each host, and
// sends only a file's to the server. The holder removes the file, and after a kill the next does.
//
// An `flock` lasts while any process has its descriptor. So a turn opens descriptors of its own,
// and a child that is forked meanwhile closes them at once.
#pragma once

#include <functional>
#include <tonnage/interop/cleanup.hpp>

#include "os/folder.hpp"

namespace tonnage::os {

class FolderLock : detail::Immovable {
 public:
  /// Waits some seconds for another holder, and calls `waiting` often meanwhile. Where the file
  /// system has no locks, it holds none. Throws SystemError.
  FolderLock(const Folder& folder, const std::function<void()>& waiting);
  ~FolderLock();

 private:
  explicit FolderLock(const Folder& folder) : folder_(folder) {}
  void open_folder();
  bool try_lock(int descriptor) const;
  bool try_lock_file();

  const Folder& folder_;
  Descriptor own_folder_;
  Descriptor file_;
};

}  // namespace tonnage::os
