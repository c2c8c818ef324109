#include <fmt/format.h>

#include <atomic>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/wrappers.hpp>

namespace tonnage {
namespace {

using detail::format_bytes;

class Limit final : public AllocatorWrapper {
 public:
  Limit(std::shared_ptr<Allocator> upstream, std::size_t limit)
      : AllocatorWrapper(std::move(upstream)), limit_(limit) {}

  void* allocate(std::size_t bytes, const Stream& stream) override {
    return charging(bytes, [&] { return AllocatorWrapper::allocate(bytes, stream); });
  }

  void* allocate_growable(std::size_t bytes, std::size_t max_bytes, const Stream& stream) override {
    return charging(bytes,
                    [&] { return AllocatorWrapper::allocate_growable(bytes, max_bytes, stream); });
  }

  bool grow(void* data, std::size_t bytes, std::size_t new_bytes, const Stream& stream) override {
    return charging(new_bytes - bytes,
                    [&] { return AllocatorWrapper::grow(data, bytes, new_bytes, stream); });
  }

  void deallocate(void* data, std::size_t bytes, const Stream& stream) noexcept override {
    AllocatorWrapper::deallocate(data, bytes, stream);
    live_ -= bytes;
  }

 private:
  /// The bytes stay counted only if the request succeeds.
  template <class Request>
  std::invoke_result_t<Request> charging(std::size_t bytes, const Request& request) {
    std::size_t live = live_;
    do {
      if (detail::checked_bytes(bytes) > limit_ - live) {
        throw OutOfMemoryError(fmt::format("{}: can't allocate {}: {} in use; the limit is {}",
                                           device().name(), format_bytes(bytes), format_bytes(live),
                                           format_bytes(limit_)));
      }
    } while (!live_.compare_exchange_weak(live, live + bytes));
    std::invoke_result_t<Request> result{};
    const detail::OnExit refund([&] { live_ -= result ? 0 : bytes; });
    result = request();
    return result;
  }

  const std::size_t limit_;
  std::atomic<std::size_t> live_ = 0;
};

}  // namespace

std::shared_ptr<Allocator> limit_allocator(std::shared_ptr<Allocator> upstream, std::size_t limit) {
  return std::make_shared<Limit>(std::move(upstream), limit);
}

}  // namespace tonnage
