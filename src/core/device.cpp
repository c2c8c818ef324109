#include <fmt/format.h>

#include <atomic>
#include <tonnage/device.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>
#include <utility>

#include "core/backend.hpp"

namespace tonnage {
namespace {

std::atomic<bool> gpu_was_used = false;

}  // namespace

Device Device::cuda(int index) {
  if (index < 0) {
    throw ValueError(fmt::format("a GPU's index can't be negative, and {} is", index));
  }
  return {Kind::cuda, index};
}

Device Device::parse(std::string_view text) {
  if (text == "cuda") {
    return cuda();
  }
  if (text == "cpu" || text == "pinned") {
    return text == "cpu" ? cpu() : pinned();
  }
  constexpr std::string_view prefix = "cuda:";
  const auto index =
      text.starts_with(prefix) ? detail::to_number(text.substr(prefix.size())) : std::nullopt;
  if (index && std::in_range<int>(*index)) {
    return cuda(static_cast<int>(*index));
  }
  throw ValueError(fmt::format("unknown device {}; the devices are cpu, pinned, cuda and cuda:N",
                               detail::quote(text)));
}

std::string Device::name() const {
  if (kind_ != Kind::cuda) {
    return kind_ == Kind::cpu ? "cpu" : "pinned";
  }
  return index_ < 0 ? "cuda" : fmt::format("cuda:{}", index_);
}

int cuda_device_count() noexcept {
  try {
    return detail::backend().device_count();
  } catch (const std::exception&) {
    return 0;
  }
}

Device device_of(const void* data) {
  return cuda_device_count() == 0 ? Device::cpu() : detail::backend().locate(data, 1);
}

bool detail::has_used_a_gpu() { return gpu_was_used; }

Device detail::resolve(Device device) {
  if (device == Device::cpu()) {
    return device;
  }
  Backend& gpus = backend();
  if (!gpu_was_used) {
    gpu_was_used = true;
  }
  if (device == Device::cuda()) {
    return Device::cuda(gpus.current_device());
  }
  if (device.index() >= gpus.device_count()) {
    throw DeviceError(fmt::format("{}: no such GPU; the last one is cuda:{}", device.name(),
                                  gpus.device_count() - 1));
  }
  return device;
}

}  // namespace tonnage

std::vector<tonnage::detail::GpuInfo> tonnage::detail::list_gpus() {
  std::vector<GpuInfo> gpus;
  for (int index = 0; index < backend().device_count(); ++index) {
    gpus.push_back(backend().info(index));
  }
  return gpus;
}

std::size_t tonnage::detail::free_bytes(Device gpu) {
  return backend().free_bytes(resolve(gpu).index());
}
