#include <map>
#include <mutex>
#include <optional>

#include "cuda/driver.hpp"
#include "cuda/driver_backend.hpp"

namespace tonnage::cuda {
namespace {

using Token = std::shared_ptr<const void>;

/// CUDA drops the token, on a thread of its own, once the graph and its executables are destroyed
/// and their launches have ended.
void hand_to_graph(const Token& token, cudaGraph_t graph, int device) {
  auto owner = std::make_unique<Token>(token);
  const auto drop = [](void* held) { delete static_cast<Token*>(held); };
  cudaUserObject_t object = nullptr;
  call(device, "cudaUserObjectCreate", [&] {
    return cudaUserObjectCreate(&object, owner.get(), drop, 1, cudaUserObjectNoDestructorSync);
  });
  static_cast<void>(owner.release());  // NOLINT(bugprone-unused-return-value): CUDA has it now.
  call(device, "cudaGraphRetainUserObject", [&] {
    const cudaError_t retained = cudaGraphRetainUserObject(graph, object);
    const cudaError_t released = cudaUserObjectRelease(object);
    return retained != cudaSuccess ? retained : released;
  });
}

}  // namespace

bool DriverBackend::capturing(detail::StreamRef stream) {
  std::optional<OnDevice> scope;  // Other streams know their own context.
  if ((stream.handle == detail::legacy_handle || stream.handle == detail::per_thread_handle) &&
      !is_current(stream.device)) {
    scope.emplace(stream.device);
  }
  CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult status = driver().is_capturing(static_cast<CUstream>(stream.handle), &state);
  if (status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    return true;
  }
  check(status, "cuStreamIsCapturing", stream.device);
  return state != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::weak_ptr<const void> DriverBackend::graph_token(detail::StreamRef stream) {
  if (stream.handle == detail::legacy_handle) {
    return {};
  }
  cudaStreamCaptureStatus state = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  call(stream.device, "cudaStreamGetCaptureInfo", [&] {
    return cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream.handle), &state, &capture,
                                    &graph);
  });
  if (state != cudaStreamCaptureStatusActive) {
    return {};
  }
  static std::mutex mutex;
  static auto* const tokens = new std::map<unsigned long long, std::weak_ptr<const void>>;
  const std::lock_guard lock(mutex);
  if (!tokens->contains(capture)) {
    std::erase_if(*tokens, [](const auto& entry) { return entry.second.expired(); });
    const Token token = std::make_shared<char>();
    hand_to_graph(token, graph, stream.device);
    tokens->emplace(capture, token);
  }
  return tokens->at(capture);
}

}  // namespace tonnage::cuda
