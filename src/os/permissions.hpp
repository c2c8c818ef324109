// Who may use a file: its owner, its group, its mode and its POSIX ACL. A file that replaces
// another takes these over, and a copy stays within them. Nobody gains access by either.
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

  /// Takes from a copy of the file whatever would let in somebody whom these keep out, and lets the
  /// copy's owner read and write. False, with `errno` set, on an error.
  bool limit(int descriptor) const;

  uid_t owner;
  gid_t group;
  /// With an ACL, the group's bits are the ACL's mask, and not what the group may do.
  mode_t mode;
  /// As the kernel stores it. Empty for none.
  std::string acl;
};

}  // namespace tonnage::os
