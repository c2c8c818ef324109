#include "diff/distances.hpp"

#include <limits>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "diff/distances.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each target.
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tonnage::cli::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

Distances target_distances(double* a, const double* b, std::size_t size, Tolerance tolerance) {
  const hn::CappedTag<double, distance_lanes> d;
  const auto infinity = hn::Set(d, std::numeric_limits<double>::infinity());
  const auto highest = hn::Set(d, std::numeric_limits<double>::max());
  const auto absolute = hn::Set(d, tolerance.absolute);
  const auto relative = hn::Set(d, tolerance.relative);
  auto largest = hn::Zero(d);
  auto largest_magnitude = hn::Zero(d);
  Distances found;
  for (std::size_t at = 0; at < size; at += hn::Lanes(d)) {
    const auto x = hn::LoadU(d, a + at);
    const auto y = hn::LoadU(d, b + at);
    const auto x_is_nan = hn::IsNaN(x);
    const auto y_is_nan = hn::IsNaN(y);
    const auto are_equal = hn::Or(hn::Eq(x, y), hn::And(x_is_nan, y_is_nan));
    const auto distance = hn::IfThenZeroElse(
        are_equal, hn::IfThenElse(hn::Or(x_is_nan, y_is_nan), infinity, hn::Abs(hn::Sub(x, y))));
    // Both stay finite, so that no infinite distance is within the tolerance.
    const auto magnitude = hn::Min(highest, hn::Max(hn::IfThenZeroElse(x_is_nan, hn::Abs(x)),
                                                    hn::IfThenZeroElse(y_is_nan, hn::Abs(y))));
    const auto allowed = hn::Min(highest, hn::Add(absolute, hn::Mul(relative, magnitude)));
    found.unequal += hn::CountTrue(d, hn::Not(are_equal));
    found.beyond_tolerance += hn::CountTrue(d, hn::Gt(distance, allowed));
    largest = hn::Max(largest, distance);
    largest_magnitude = hn::Max(largest_magnitude, magnitude);
    hn::StoreU(distance, d, a + at);
  }
  found.largest = hn::GetLane(hn::MaxOfLanes(d, largest));
  found.magnitude = hn::GetLane(hn::MaxOfLanes(d, largest_magnitude));
  return found;
}

}  // namespace
}  // namespace tonnage::cli::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tonnage::cli {

HWY_EXPORT(target_distances);

Distances measure_distances(double* a, const double* b, std::size_t size, Tolerance tolerance) {
  return HWY_DYNAMIC_DISPATCH(target_distances)(a, b, size, tolerance);
}

}  // namespace tonnage::cli
#endif
