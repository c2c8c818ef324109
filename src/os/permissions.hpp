// Who may use a file: its owner, its group, its mode and its POSIX ACL. A file that replaces
// another takes these over, and where it can't have them all, nobody gains access by that.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "os/folder.hpp"

namespace tonnage::os {

struct Permissions {
  /// Follows links. Nothing if the entry leads nowhere. Throws SystemError.
  static std::optional<Permissions> of(const Folder& folder, const std::string& entry);

  /// Gives them to a file that only its owner can open so far. False, with `errno` set, on an
  /// error.
  bool give_to(int descriptor) const;

  /// The same, but the file's group may do only what everybody may. A pure function.
  Permissions for_another_group() const;

  uid_t owner;
  gid_t group;
  /// With an ACL, the group's bits are the ACL's mask, and not what the group may do.
  mode_t mode;
  /// As the kernel stores it. Empty for none.
  std::string acl;
};

}  // namespace tonnage::os
