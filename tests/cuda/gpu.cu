// The contract suite's helpers, on real CUDA.
#include <cuda_runtime.h>

#include <atomic>

#include "contract/gpu.hpp"

namespace tonnage::test {
namespace {

enum Flag : int { closed, opened, timed_out };

__device__ std::uint64_t nanoseconds() {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void wait_kernel(volatile int* flag, std::uint64_t limit) {
  for (const std::uint64_t start = nanoseconds(); flag == nullptr || *flag == closed;) {
    if (nanoseconds() - start > limit) {
      if (flag != nullptr) {
        *flag = timed_out;
      }
      return;
    }
    __nanosleep(1000);
  }
}

__device__ unsigned long long mismatches;

__global__ void check_kernel(const std::uint8_t* data, std::size_t bytes, std::uint8_t value) {
  for (std::size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < bytes;
       at += gridDim.x * blockDim.x) {
    if (data[at] != value) {
      atomicAdd(&mismatches, 1);
      return;
    }
  }
}

void require(cudaError_t status) {
  if (status != cudaSuccess) {
    throw DeviceError(cudaGetErrorString(status));
  }
}

cudaStream_t native(const Stream& stream) { return static_cast<cudaStream_t>(stream.handle()); }

void launch_wait(volatile int* flag, std::uint64_t limit, const Stream& stream) {
  void* arguments[] = {&flag, &limit};
  require(cudaLaunchKernel(wait_kernel, 1, 1, arguments, 0, native(stream)));
}

/// Flags are never freed, because freeing pinned memory waits for the GPU.
volatile int* new_flag() {
  constexpr std::size_t count = 1 << 16;
  static int* const flags = [] {
    int* made = nullptr;
    require(cudaMallocHost(&made, count * sizeof(int)));
    return made;
  }();
  static std::atomic<std::size_t> next = 0;
  return &(flags[next++ % count] = closed);
}

}  // namespace

struct Gate::State {
  volatile int* flag = new_flag();
};

Gate::Gate(const Stream& stream) : state_(std::make_shared<State>()) {
  launch_wait(state_->flag, 3'000'000'000, stream);
}

Gate::~Gate() { open(); }

void Gate::open() {
  EXPECT_NE(int{*state_->flag}, timed_out) << "a call waited for a stream that was held up";
  *state_->flag = opened;
}

void slow_work(const Stream& stream) { launch_wait(nullptr, 30'000'000, stream); }

void foreign_fill(void* data, std::size_t bytes, std::uint8_t value, const Stream& stream) {
  require(cudaMemsetAsync(data, value, bytes, native(stream)));
}

void check_on_gpu(const void* data, std::size_t bytes, std::uint8_t value, const Stream& stream) {
  void* arguments[] = {&data, &bytes, &value};
  require(cudaLaunchKernel(check_kernel, 128, 256, arguments, 0, native(stream)));
}

std::size_t failed_checks() {
  require(cudaDeviceSynchronize());
  unsigned long long count = 0;
  const unsigned long long none = 0;
  require(cudaMemcpyFromSymbol(&count, mismatches, sizeof(count)));
  require(cudaMemcpyToSymbol(mismatches, &none, sizeof(none)));
  return count;
}

struct Graph::State {
  ~State() { EXPECT_EQ(cudaGraphExecDestroy(executable), cudaSuccess); }

  cudaGraphExec_t executable = nullptr;
};

Graph::Graph(const Stream& stream, const std::function<void()>& work)
    : state_(std::make_shared<State>()) {
  require(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeGlobal));
  EXPECT_NO_THROW(work());
  cudaGraph_t graph = nullptr;
  require(cudaStreamEndCapture(native(stream), &graph));
  require(cudaGraphInstantiate(&state_->executable, graph));
  require(cudaGraphDestroy(graph));
}

void Graph::launch(const Stream& stream) const {
  require(cudaGraphLaunch(state_->executable, native(stream)));
}

void* create_foreign_stream() {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

void destroy_foreign_stream(void* handle) {
  require(cudaStreamDestroy(static_cast<cudaStream_t>(handle)));
}

}  // namespace tonnage::test
