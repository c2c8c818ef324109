#include "os/permissions.hpp"

#include <fcntl.h>
#include <linux/limits.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "os/paths.hpp"

namespace tonnage::os {
namespace {

constexpr const char* acl_attribute = "system.posix_acl_access";

/// Only root may give a file away, a container may not know an id, and some file systems have no
/// modes or no ACLs.
bool was_refused() {
  return errno == EPERM || errno == EINVAL || errno == EOPNOTSUPP || errno == ENOSYS;
}

bool found_no_acl() { return errno == ENODATA || was_refused(); }

/// The ACL with each entry as `edit` leaves it.
template <class Edit>
std::string edit_entries(std::string acl, const Edit& edit) {
  posix_acl_xattr_entry entry{};
  for (std::size_t at = sizeof(posix_acl_xattr_header); at + sizeof(entry) <= acl.size();
       at += sizeof(entry)) {
    std::memcpy(&entry, acl.data() + at, sizeof(entry));
    edit(entry);
    std::memcpy(acl.data() + at, &entry, sizeof(entry));
  }
  return acl;
}

/// Anybody may be in one group and not in another. So under another group, the group and the others
/// both get only what every user had.
Permissions for_any_group(Permissions old) {
  mode_t common = old.mode >> 3 & old.mode & S_IRWXO;
  edit_entries(old.acl, [&](const posix_acl_xattr_entry& entry) {
    common &= entry.e_tag == ACL_USER_OBJ ? S_IRWXO : entry.e_perm;
  });
  old.mode = (old.mode & S_IRWXU) | common << 3 | common;
  old.acl = edit_entries(old.acl, [&](posix_acl_xattr_entry& entry) {
    if (entry.e_tag == ACL_GROUP_OBJ || entry.e_tag == ACL_OTHER) {
      entry.e_perm = static_cast<std::uint16_t>(common);
    }
  });
  return old;
}

}  // namespace

std::optional<Permissions> Permissions::of(const Folder& folder, const std::string& entry) {
  struct stat status {};
  if (fstatat(folder.descriptor(), entry.c_str(), &status, 0) == 0) {
    const std::filesystem::path path = folder.path() / entry;
    std::string acl(XATTR_SIZE_MAX, '\0');
    const ssize_t size = getxattr(path.c_str(), acl_attribute, acl.data(), acl.size());
    if (size >= 0 || found_no_acl()) {
      acl.resize(size >= 0 ? static_cast<std::size_t>(size) : 0);
      return Permissions{status.st_uid, status.st_gid, status.st_mode & 0777, std::move(acl)};
    }
  }
  if (const int error = errno; !leads_nowhere({error, std::generic_category()})) {
    folder.fail(error, entry, "can't keep the permissions");
  }
  return std::nullopt;
}

bool Permissions::give_to(int descriptor) const {
  const bool has_group = fchown(descriptor, owner, group) == 0 ||
                         fchown(descriptor, static_cast<uid_t>(-1), group) == 0;
  if (!has_group && !was_refused()) {
    return false;
  }
  struct stat status {};
  if (fstat(descriptor, &status) != 0) {
    return false;
  }
  const Permissions given = status.st_gid == group ? *this : for_any_group(*this);
  if (!acl.empty()) {  // It sets the mode too.
    if (fsetxattr(descriptor, acl_attribute, given.acl.data(), given.acl.size(), 0) == 0) {
      return true;
    }
    return was_refused() && (fchmod(descriptor, mode & S_IRWXU) == 0 || was_refused());
  }
  // The file may have inherited an ACL from its folder.
  return (fremovexattr(descriptor, acl_attribute) == 0 || found_no_acl()) &&
         (fchmod(descriptor, given.mode) == 0 || was_refused());
}

bool Permissions::limit(int descriptor) const {
  struct stat copy {};
  const bool copy_has_acl = fgetxattr(descriptor, acl_attribute, nullptr, 0) >= 0;
  if ((!copy_has_acl && !found_no_acl()) || fstat(descriptor, &copy) != 0) {
    return false;
  }
  const bool has_same_users = copy.st_gid == group && acl.empty() && !copy_has_acl;
  const mode_t allowed = has_same_users ? mode : for_any_group(*this).mode;
  return fchmod(descriptor, (copy.st_mode & allowed) | S_IRUSR | S_IWUSR) == 0 || was_refused();
}

}  // namespace tonnage::os
