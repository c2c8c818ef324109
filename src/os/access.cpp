#include "os/access.hpp"

#include <sys/stat.h>

#include <cerrno>

namespace tonnage::os {

void limit_access(int copy, const File& original, const std::filesystem::path& name) {
  struct stat from {};
  struct stat to {};
  if (fstat(original.descriptor(), &from) != 0 || fstat(copy, &to) != 0) {
    fail_at(name, errno, "can't set the permissions");
  }
  mode_t allowed = from.st_mode;
  if (to.st_gid != from.st_gid) {  // Anyone may be in one of the two groups and not in the other.
    const mode_t common = (allowed >> 3) & allowed & S_IRWXO;
    allowed = (allowed & S_IRWXU) | common << 3 | common;
  }
  // Some file systems have no modes.
  if (fchmod(copy, (to.st_mode & allowed & 0777) | S_IRUSR | S_IWUSR) != 0 && errno != EPERM &&
      errno != EOPNOTSUPP && errno != ENOSYS) {
    fail_at(name, errno, "can't set the permissions");
  }
}

}  // namespace tonnage::os
