/* Preloaded, this gives folders other file systems, by how their names start:
 *
 *   bucket     can't rename, and writes a file only at its end
 *   fuse       says that it is FUSE's
 *   fuse-log   also writes a file only at its end
 *   watched    prints what is flushed, named and removed
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

static int lies_in(int descriptor, const char* folder) {
  char link[64];
  char path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && strstr(path, folder) != NULL;
}

static int refuse(int error) {
  errno = error;
  return -1;
}

int renameat(int from, const char* old_name, int to, const char* name) {
  const int result = lies_in(from, "/bucket")
                         ? refuse(ENOSYS)
                         : (int)syscall(SYS_renameat2, from, old_name, to, name, 0);
  if (result == 0 && lies_in(to, "/watched")) {
    dprintf(1, "name %s\n", name);
  }
  return result;
}

ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  return (lies_in(file, "/bucket/") || lies_in(file, "/fuse-log/")) &&
                 offset != lseek(file, 0, SEEK_END)
             ? refuse(EINVAL)
             : syscall(SYS_pwrite64, file, bytes, size, offset);
}

int fstatfs(int file, struct statfs* system) {
  const int result = (int)syscall(SYS_fstatfs, file, system);
  if (lies_in(file, "/fuse")) {
    system->f_type = FUSE_SUPER_MAGIC;
  }
  return result;
}

int fsync(int file) {
  if (lies_in(file, "/watched")) {
    dprintf(1, "flush %s\n", lies_in(file, "/watched/") ? "file" : "folder");
  }
  return (int)syscall(SYS_fsync, file);
}

int unlinkat(int folder, const char* name, int flags) {
  if (lies_in(folder, "/watched") && name[0] != '.') {
    dprintf(1, "remove %s\n", name);
  }
  return (int)syscall(SYS_unlinkat, folder, name, flags);
}
