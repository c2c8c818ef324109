#include "os/cgroup.hpp"

#include <gtest/gtest.h>

#include <map>

#include "support/files.hpp"

namespace tonnage::test {
namespace {

/// The limits of a process on a machine that has only these files.
os::CgroupLimits cgroup_limits_with(const std::map<std::string, std::string>& files) {
  const TemporaryFolder root;
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    root.write(name, text + '\n');
  }
  return os::read_cgroup_limits(root.path());
}

constexpr const char* unified_mount =
    "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
    "30 22 0:26 / /cg rw,nosuid shared:4 master:2 - cgroup2 cgroup2 rw,nsdelegate";

TEST(Cgroup, Version2TakesTheTightestOfNestedGroups) {
  const auto limits = cgroup_limits_with({{"proc/self/cgroup", "0::/job/step:1/task"},
                                          {"proc/self/mountinfo", unified_mount},
                                          {"cg/job/cpu.max", "250000 100000"},
                                          {"cg/job/memory.max", "9000"},
                                          {"cg/job/memory.swap.max", "0"},
                                          {"cg/job/step:1/cpu.max", "400000 50000"},
                                          {"cg/job/step:1/memory.max", "5000"},
                                          {"cg/job/step:1/task/cpu.max", "max 100000"},
                                          {"cg/job/step:1/task/memory.max", "max"},
                                          {"cg/job/other/memory.max", "1"}});
  EXPECT_EQ(limits.cpus, 3);
  EXPECT_EQ(limits.usable_bytes(100'000, 700), 5000);
}

TEST(Cgroup, Version2InANamespaceHasItsLimitsAtTheTop) {
  const auto limits = cgroup_limits_with({{"proc/self/cgroup", "0::/"},
                                          {"proc/self/mountinfo", unified_mount},
                                          {"cg/cpu.max", "1000 100000"},
                                          {"cg/memory.max", "5000"},
                                          {"cg/memory.swap.max", "max"}});
  EXPECT_EQ(limits.cpus, 1);
  EXPECT_EQ(limits.usable_bytes(100'000, 700), 5700);
  EXPECT_EQ(limits.usable_bytes(4000, 0), 4000);
}

TEST(Cgroup, Version1InAContainerThatMountsOnlyItsOwnGroup) {
  const auto limits = cgroup_limits_with(
      {{"proc/self/cgroup", "5:cpuset:/\n4:memory:/my pod/a\n3:cpu,cpuacct:/my pod/a\n0::/"},
       {"proc/self/mountinfo",
        "31 30 0:27 / /set ro - cgroup cgroup rw,cpuset\n"
        "32 30 0:28 /my\\040pod /the\\040cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        "33 30 0:29 /my\\040pod/a /mem ro - cgroup cgroup rw,memory"},
       {"set/cpu.cfs_quota_us", "100000"},
       {"set/cpu.cfs_period_us", "100000"},
       {"the cpu/cpu.cfs_quota_us", "400000"},
       {"the cpu/cpu.cfs_period_us", "100000"},
       {"the cpu/a/cpu.cfs_quota_us", "-1"},
       {"the cpu/a/cpu.cfs_period_us", "100000"},
       {"mem/memory.limit_in_bytes", "9223372036854771712"},
       {"mem/memory.stat",
        "cache 1\nhierarchical_memory_limit 5000\nhierarchical_memsw_limit 5200"}});
  EXPECT_EQ(limits.cpus, 4);
  EXPECT_EQ(limits.usable_bytes(100'000, 700), 5200);
  EXPECT_EQ(limits.usable_bytes(100'000, 0), 5000);
}

TEST(Cgroup, WhatIsFreeCountsOtherProcessesButNotThePageCache) {
  std::map<std::string, std::string> files{
      {"proc/self/cgroup", "0::/job/task"},
      {"proc/self/mountinfo", unified_mount},
      {"cg/job/memory.max", "9000"},
      {"cg/job/memory.current", "8900"},
      {"cg/job/memory.stat",
       "anon 5000\nfile 3900\nshmem 3000\ninactive_file 700\nactive_file 200"},
      {"cg/job/task/memory.max", "5000"},
      {"cg/job/task/memory.current", "100"}};
  EXPECT_EQ(cgroup_limits_with(files).free_bytes, 1000);
  files["cg/job/task/memory.high"] = "600";
  EXPECT_EQ(cgroup_limits_with(files).free_bytes, 500);
  files["cg/job/task/memory.current"] = "601";
  EXPECT_EQ(cgroup_limits_with(files).free_bytes, 0);

  const auto version_1 = cgroup_limits_with(
      {{"proc/self/cgroup", "4:memory:/task"},
       {"proc/self/mountinfo", "33 30 0:29 / /mem ro - cgroup cgroup rw,memory"},
       {"mem/memory.limit_in_bytes", "5000"},
       {"mem/memory.usage_in_bytes", "4900"},
       {"mem/memory.stat", "inactive_file 1\ntotal_inactive_file 300\ntotal_active_file 20"},
       {"mem/task/memory.usage_in_bytes", "100"},
       {"mem/task/memory.stat", "hierarchical_memory_limit 5000"}});
  EXPECT_EQ(version_1.free_bytes, 420);
}

TEST(Cgroup, AnotherGroupsLimitsDontApply) {
  for (const auto& [own, top] :
       {std::pair{"/ab", "/a"}, {"/", "/a"}, {"/../b", "/"}, {"/", "/../.."}}) {
    const auto limits = cgroup_limits_with(
        {{"proc/self/cgroup", std::string("0::") + own},
         {"proc/self/mountinfo", std::string("30 22 0:26 ") + top + " /cg rw - cgroup2 none rw"},
         {"cg/memory.max", "5000"}});
    EXPECT_EQ(limits.memory_bytes, SIZE_MAX) << own << " under " << top;
  }
}

TEST(Cgroup, MissingAndMalformedFilesSetNoLimit) {
  for (const auto& limits :
       {cgroup_limits_with({}),
        cgroup_limits_with({{"proc/self/cgroup", "\n:\n0"},
                            {"proc/self/mountinfo", "-\n1 2 3 \\ \\9 - cgroup\n1 2 3 4 5"}}),
        cgroup_limits_with({{"proc/self/cgroup", "0::/"},
                            {"proc/self/mountinfo", unified_mount},
                            {"cg/cpu.max", "100000 0"},
                            {"cg/memory.max", "99999999999999999999999"},
                            {"cg/memory.swap.max", ""}})}) {
    EXPECT_EQ(limits.cpus, SIZE_MAX);
    EXPECT_EQ(limits.free_bytes, SIZE_MAX);
    EXPECT_EQ(limits.usable_bytes(100'000, 700), 100'700);
  }
}

}  // namespace
}  // namespace tonnage::test
