// Timing, and checking what was timed.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <tonnage/storage.hpp>

#include "cpu/file.hpp"

namespace tonnage::cli {

/// In GB/s.
struct Speed {
  double median;
  double low;
  double high;
};

struct Target {
  double must;
  double aim;
};

const char* verdict(double ratio, Target target);

struct Row {
  std::string key;
  std::string work;
  Speed speed;
  std::optional<Target> target{};
};

/// Runs `work` once to warm up, and then several times by the clock. `prepare` runs before each,
/// off the clock.
Speed measure(
    std::size_t bytes, const std::function<void()>& work,
    const std::function<void()>& prepare = [] {});

/// Throws unless `actual` is `source` converted. Elements at both ends and in the middle are
/// checked against the scalar rule.
void verify_samples(const Storage& actual, const Storage& source);

/// Also compares every element with the host's conversion. `source` has no NaN.
void verify(const Storage& actual, const Storage& source);

/// The same for what `as_layers(weights)` has become.
void verify(const std::map<std::string, Array>& layers, const Storage& weights);

/// Times and verifies a copy.
Speed measure_copy(std::size_t bytes, const Storage& dst, const Storage& src);

/// For a checkpoint that the caller removes again.
std::filesystem::path scratch_name(const std::filesystem::path& folder);

enum class Cache { warm, cold };

/// A file of `weights` in the temporary folder, and so in the page cache.
class CachedCheckpoint {
 public:
  explicit CachedCheckpoint(const Storage& weights);

  std::string path() const;
  /// Times and verifies all of a load: opening, allocating and copying.
  Speed measure_load(const LoadOptions& options, Cache cache = Cache::warm) const;

 private:
  void evict() const;

  Storage weights_;
  cpu::File file_;
};

}  // namespace tonnage::cli
