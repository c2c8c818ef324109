#include <fmt/format.h>

#include <tonnage/error.hpp>

#include "core/backend.hpp"
#include "core/text.hpp"
#include "cpu/convert.hpp"
#include "cpu/workers.hpp"
#include "verbs.hpp"

namespace tonnage::cli {

Report info() {
  Report report{{{"version", TONNAGE_VERSION},
                 {"simd", cpu::simd_target()},
                 {"threads", cpu::thread_count()},
                 {"gpus", Json::array()}},
                fmt::format("tonnage {}\ncpu     {}, threads: {}\n", TONNAGE_VERSION,
                            cpu::simd_target(), cpu::thread_count())};
  try {
    for (int index = 0; index < detail::backend().device_count(); ++index) {
      const detail::GpuInfo gpu = detail::backend().info(index);
      const std::string device = Device::cuda(index).name();
      report.json["gpus"].push_back({{"device", device},
                                     {"name", gpu.name},
                                     {"architecture", gpu.architecture},
                                     {"memory_bytes", gpu.memory_bytes}});
      report.text += fmt::format("{:7} {}, {}, {}\n", device, gpu.name, gpu.architecture,
                                 detail::format_bytes(gpu.memory_bytes));
    }
  } catch (const DeviceError& error) {
    report.json["gpu_error"] = error.what();
    report.text += fmt::format("{}\n", error.what());
  }
  return report;
}

}  // namespace tonnage::cli
