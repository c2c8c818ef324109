// The benchmark's rows. The first of each group is the ceiling for the others.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/cached_checkpoint.hpp"

namespace tonnage::cli {

struct Target {
  double must;
  double aim;
};

struct Row {
  std::string key;
  std::string work;
  Speed speed;
  std::optional<Target> target{};
  std::optional<Speed> ceiling{};  // If that was measured again, just before this row.
};

/// `weights` is pageable float32, and `file` holds the same values.
std::vector<Row> host_rows(const Storage& weights, const CachedCheckpoint& file);
std::vector<Row> link_rows(const Storage& weights, const CachedCheckpoint& file);
std::vector<Row> gpu_memory_rows(const Storage& weights);

}  // namespace tonnage::cli
