#include "os/cgroup.hpp"

#include <algorithm>
#include <charconv>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "os/kernel_text.hpp"

namespace tonnage::os {
namespace {

/// A line of /proc/self/mountinfo that mounts a hierarchy of groups.
struct CgroupMount {
  /// The group that appears at `folder`. A container often mounts only its own group.
  std::string top_group;
  std::string folder;
  /// Version 1's mount options, which name its controllers. Empty for version 2.
  std::string controllers;
};

/// Version 2 has one hierarchy for all controllers, and lists none.
constexpr std::string_view version_2;
/// Version 1 writes a number near 2^63 where there is no limit.
constexpr std::size_t no_version_1_limit = std::size_t{1} << 62;

bool lists_controller(std::string_view list, std::string_view controller) {
  do {
    if (take_until(list, ',') == controller) {
      return true;
    }
  } while (!list.empty());
  return false;
}

/// The kernel writes a blank or a backslash in a mount's paths as an octal escape, such as \040.
std::string unescape_mount_path(std::string_view text) {
  std::string path(take_until(text, '\\'));
  while (text.size() >= 3) {
    unsigned char code = '?';
    const std::string_view digits = text.substr(0, 3);
    std::from_chars(digits.data(), digits.data() + digits.size(), code, 8);
    text.remove_prefix(3);
    path += static_cast<char>(code);
    path += take_until(text, '\\');
  }
  return path;
}

/// A line is "ID PARENT DEVICE TOP FOLDER OPTIONS... - TYPE SOURCE OPTIONS".
std::vector<CgroupMount> parse_cgroup_mounts(std::string_view mountinfo) {
  std::vector<CgroupMount> mounts;
  while (!mountinfo.empty()) {
    std::string_view line = take_until(mountinfo, '\n');
    const auto word_after = [&](int skipped) {
      for (; skipped > 0; --skipped) {
        take_until(line, ' ');
      }
      return take_until(line, ' ');
    };
    const std::string_view top = word_after(3);
    const std::string_view folder = word_after(0);
    while (!line.empty() && word_after(0) != "-") {
    }
    if (const std::string_view type = word_after(0); type == "cgroup" || type == "cgroup2") {
      mounts.push_back({unescape_mount_path(top), unescape_mount_path(folder),
                        std::string(type == "cgroup" ? word_after(1) : version_2)});
    }
  }
  return mounts;
}

/// The process's group in a controller's hierarchy. A line is "ID:CONTROLLERS:GROUP".
std::optional<std::string_view> parse_own_group(std::string_view memberships,
                                                std::string_view controller) {
  while (!memberships.empty()) {
    std::string_view line = take_until(memberships, '\n');
    take_until(line, ':');
    if (lists_controller(take_until(line, ':'), controller)) {
      return line;
    }
  }
  return std::nullopt;
}

/// The folders of the groups from the mount's top down to `group`. None if it lies elsewhere.
std::vector<std::string> folders_down_to(std::string_view group, const CgroupMount& mount) {
  for (std::string_view top = mount.top_group; !top.empty();) {
    if (take_until(top, '/') != take_until(group, '/')) {
      return {};
    }
  }
  std::vector<std::string> folders{mount.folder + '/'};
  while (!group.empty()) {
    const std::string_view name = take_until(group, '/');
    if (name == "..") {  // The process was moved out of its namespace's group.
      return {};
    }
    folders.push_back(folders.back() + std::string(name) + '/');
  }
  return folders;
}

void tighten(std::size_t& limit, std::optional<std::size_t> other) {
  limit = std::min(limit, other.value_or(SIZE_MAX));
}

std::optional<std::size_t> cpus_in_quota(std::string_view quota, std::string_view period) {
  const std::size_t allowed = leading_number(quota).value_or(0);
  const std::size_t whole = leading_number(period).value_or(0);
  return allowed != 0 && whole != 0 ? std::optional(detail::divide_up(allowed, whole))
                                    : std::nullopt;
}

/// What is left of a group's limit. `reclaimable` are the keys in its file `memory.stat` of what
/// the kernel would free to stay within the limit.
std::size_t left_of(std::size_t limit, std::string_view usage, std::string_view stat,
                    std::initializer_list<std::string_view> reclaimable) {
  std::size_t used = leading_number(usage).value_or(0);
  for (const std::string_view key : reclaimable) {
    used -= std::min(used, keyed_number(stat, key).value_or(0));
  }
  return limit - std::min(limit, used);
}

}  // namespace

std::size_t CgroupLimits::usable_bytes(std::size_t machine_memory, std::size_t machine_swap) const {
  return std::min(std::min(machine_memory, memory_bytes) + std::min(machine_swap, swap_bytes),
                  memory_and_swap_bytes);
}

CgroupLimits read_cgroup_limits(const std::string& root) {
  const auto text_of = [&](const std::string& path) { return read_kernel_text(root + path); };
  const std::string memberships = text_of("/proc/self/cgroup");
  CgroupLimits limits;
  for (const CgroupMount& mount : parse_cgroup_mounts(text_of("/proc/self/mountinfo"))) {
    const auto folders_for = [&](std::string_view controller) {
      const auto group = parse_own_group(memberships, controller);
      return group && lists_controller(mount.controllers, controller)
                 ? folders_down_to(*group, mount)
                 : std::vector<std::string>();
    };
    for (const std::string& folder : folders_for(version_2)) {
      const std::string both = text_of(folder + "cpu.max");
      std::string_view period = both;
      const std::string_view quota = take_until(period, ' ');
      tighten(limits.cpus, cpus_in_quota(quota, period));
      std::size_t most = leading_number(text_of(folder + "memory.max")).value_or(SIZE_MAX);
      tighten(limits.memory_bytes, most);
      tighten(limits.swap_bytes, leading_number(text_of(folder + "memory.swap.max")));
      tighten(most, leading_number(text_of(folder + "memory.high")));  // Beyond it, all stall.
      if (most != SIZE_MAX) {
        tighten(limits.free_bytes,
                left_of(most, text_of(folder + "memory.current"), text_of(folder + "memory.stat"),
                        {"active_file", "inactive_file", "slab_reclaimable"}));
      }
    }
    for (const std::string& folder : folders_for("cpu")) {
      tighten(limits.cpus, cpus_in_quota(text_of(folder + "cpu.cfs_quota_us"),
                                         text_of(folder + "cpu.cfs_period_us")));
    }
    // Version 1 itself works out which enclosing groups apply, those out of sight too.
    const std::vector<std::string> folders = folders_for("memory");
    for (const std::string& folder : folders) {
      const std::string stat = text_of(folder + "memory.stat");
      std::size_t most = keyed_number(stat, "hierarchical_memory_limit").value_or(SIZE_MAX);
      tighten(most, leading_number(text_of(folder + "memory.limit_in_bytes")));
      if (folder == folders.back()) {
        tighten(limits.memory_bytes, most);
        tighten(limits.memory_and_swap_bytes, keyed_number(stat, "hierarchical_memsw_limit"));
      }
      if (most < no_version_1_limit) {
        tighten(limits.free_bytes, left_of(most, text_of(folder + "memory.usage_in_bytes"), stat,
                                           {"total_active_file", "total_inactive_file"}));
      }
    }
  }
  return limits;
}

}  // namespace tonnage::os
