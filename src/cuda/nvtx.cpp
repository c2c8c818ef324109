#include <nvtx3/nvToolsExt.h>

#include "core/profiled.hpp"

namespace tonnage::detail {
namespace {

nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("tonnage");
  return handle;
}

}  // namespace

// NVTX's calls return a depth, or that no profiler listens, and never an error.
Profiled::Profiled(const char* name, std::size_t bytes) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  attributes.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
  attributes.payload.ullValue = bytes;
  nvtxDomainRangePushEx(domain(), &attributes);
}

Profiled::~Profiled() { nvtxDomainRangePop(domain()); }

}  // namespace tonnage::detail
