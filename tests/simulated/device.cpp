#include "simulated/device.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <zlib.h>

#include <cstring>
#include <set>
#include <tonnage/interop/sizes.hpp>

#include "contract/gpu.hpp"
#include "core/footprint.hpp"
#include "core/overlap.hpp"
#include "core/profiled.hpp"
#include "core/stream_state.hpp"
#include "cpu/decode.hpp"
#include "cpu/lossless.hpp"
#include "cpu/permute.hpp"
#include "encodings/packing.hpp"
#include "os/descriptor.hpp"
#include "simulated/memory.hpp"
#include "simulated/timeline.hpp"

namespace tonnage::simulated {
namespace {

using detail::EventRef;
using detail::Heap;
using detail::Move;
using detail::Role;
using detail::StreamRef;

thread_local int current = 0;
thread_local std::string* profile_of_thread = nullptr;

bool reaches(StreamRef stream, Device device) {
  return device == Device::pinned() || device == Device::cuda(stream.device);
}

/// All the bytes from one side's lowest to its highest. Its indices can be read on the host.
Span extent_of(Move move, Role role) {
  detail::Side& side = role == Role::dst ? move.dst : move.src;
  detail::MoveAxis& first = move.axes[0];
  if (side.rows != nullptr) {
    const auto [least, most] = std::ranges::minmax(std::span(side.rows, first.length));
    side.start =
        detail::stepped(side.start, least, role == Role::dst ? first.dst_stride : first.src_stride);
    first.length = most - least + 1;
    side.rows = nullptr;
  }
  const auto [begin, end] = detail::bounds_of(move, role);
  return {detail::pointer_to(begin), end - begin, DType::uint8, side.device};
}

void check_move(const Move& move) {
  EXPECT_NE(move.size(), 0);
  EXPECT_TRUE(move.dst.file == 0 && move.src.file == 0 && !move.src.is_big_endian);
  if (!move.is_indexed()) {
    EXPECT_FALSE(detail::Footprint(move, Role::dst).meets({move, Role::src}))
        << "the sides of one GPU operation overlap";
  }
}

struct Gpus final : detail::Backend {
  int device_count() override { return 2; }
  int current_device() override { return current; }

  detail::GpuInfo info(int device) override {
    const Lock lock = enter("info", Call::last_to_fail);
    return {"Simulated GPU", "none", memory.capacity, std::to_string(device)};
  }

  std::size_t free_bytes(int device) override {
    const Lock lock = enter("free_bytes", Call::last_to_fail);
    return memory.capacity - std::min(memory.capacity, memory.used_bytes(device));
  }

  Device locate(const void* data, std::size_t bytes) override {
    const Lock lock = enter("locate", Call::last_to_fail);
    return memory.locate(data, bytes);
  }

  void* allocate(Heap heap, std::size_t bytes, StreamRef stream) override {
    Lock lock = enter("allocate");
    ++allocations;
    void* const data = memory.allocate(bytes, stream.device);
    if (data != nullptr || heap != Heap::ordered) {
      return data;
    }
    timeline.finish_all(lock);
    return memory.allocate(bytes, stream.device);
  }

  void deallocate(Heap heap, void* data, StreamRef stream) override {
    Lock lock(mutex);
    if (heap == Heap::ordered) {
      timeline.enqueue(stream, [this, data] { memory.deallocate(data); });
    } else {
      timeline.finish_all(lock);
      memory.deallocate(data);
    }
    maybe_fail("deallocate", Call::last_to_fail);
  }

  bool maps_pages(int /*device*/) override { return true; }

  void* reserve(std::size_t bytes, int device) override {
    const Lock lock = enter("reserve");
    return memory.reserve(bytes, device);
  }

  void unreserve(void* data, std::size_t bytes, int /*device*/) override {
    const Lock lock(mutex);
    memory.unreserve(data, bytes);
    maybe_fail("unreserve", Call::last_to_fail);
  }

  bool map(void* data, std::size_t bytes, int device) override {
    const Lock lock = enter("map");
    ++allocations;
    return memory.map(data, bytes, device);
  }

  int map_shareable(void* data, std::size_t bytes, int device) override {
    const Lock lock = enter("map_shareable");
    os::Descriptor file(memfd_create("simulated", MFD_CLOEXEC));
    EXPECT_EQ(ftruncate(file.get(), static_cast<off_t>(bytes)), 0);
    return memory.map_file(data, bytes, file.get(), device) ? file.release() : -1;
  }

  bool map_shared(void* data, std::size_t bytes, int descriptor, int device) override {
    const Lock lock = enter("map_shared");
    return memory.map_file(data, bytes, descriptor, device);
  }

  void unmap(void* data, std::size_t bytes, int /*device*/) override {
    const Lock lock(mutex);
    memory.unmap(data, bytes);
    maybe_fail("unmap", Call::last_to_fail);
  }

  void open_to_peer(int device, int peer) override {
    const Lock lock = enter("open_to_peer");
    peers.emplace(device, peer);
  }

  bool pin(void* data, std::size_t bytes, int /*device*/) override {
    const Lock lock = enter("pin");
    ++allocations;
    memory.pin(data, bytes);
    return true;
  }

  bool pin_read_only(void* data, std::size_t bytes, int /*device*/) override {
    const Lock lock = enter("pin_read_only");
    const bool is_pinned = pins_files && memory.pin_read_only(data, bytes);
    file_bytes_pinned += is_pinned ? bytes : 0;
    return is_pinned;
  }

  bool is_unused(int /*device*/) override {
    const Lock lock = enter("is_unused");
    return gates == 0;
  }

  void unpin(void* data, int /*device*/) override {
    const Lock lock(mutex);
    memory.unpin(data);
    maybe_fail("unpin", Call::last_to_fail);
  }

  void load_kernels(int /*device*/) override { const Lock lock = enter("load_kernels"); }

  StreamRef create_stream(int device, detail::Priority /*priority*/) override {
    const Lock lock = enter("create_stream");
    return timeline.create_stream(device);
  }

  void destroy(StreamRef stream) override {
    const Lock lock(mutex);
    timeline.destroy(stream);
    maybe_fail("destroy", Call::last_to_fail);
  }

  bool idle(StreamRef stream) override {
    const Lock lock = enter("idle");
    return timeline.poll(timeline.tail(stream));
  }

  void synchronize(StreamRef stream) override {
    Lock lock(mutex);
    timeline.finish(timeline.tail(stream), lock);
    maybe_fail("synchronize", Call::ordinary);
  }

  void synchronize_all(int /*device*/) override {
    Lock lock(mutex);
    timeline.finish_all(lock);
    maybe_fail("synchronize_all", Call::ordinary);
  }

  bool capturing(StreamRef stream) override {
    const Lock lock = enter("capturing", Call::last_to_fail);
    return timeline.capturing(stream);
  }

  std::weak_ptr<const void> graph_token(StreamRef stream) override {
    const Lock lock = enter("graph_token");
    const auto recording = timeline.recording(stream);
    return recording ? recording->token : nullptr;
  }

  EventRef create_event(int device) override {
    const Lock lock = enter("create_event");
    auto* const handle = reinterpret_cast<void*>(++last_event);  // NOLINT(*-int-to-ptr)
    events[handle] = nullptr;
    return {device, handle};
  }

  void destroy(EventRef event) override {
    const Lock lock(mutex);
    EXPECT_EQ(events.erase(event.handle), 1);
    captured_events.erase(event.handle);
    maybe_fail("destroy", Call::last_to_fail);
  }

  void record(EventRef event, StreamRef stream) override {
    const Lock lock = enter("record");
    EXPECT_EQ(event.device, stream.device) << "an event is recorded on another GPU's stream";
    if (const auto recording = timeline.recording(stream)) {
      captured_events[event.handle] = recording;
    } else {
      events.at(event.handle) = timeline.tail(stream);
    }
  }

  void wait(StreamRef stream, EventRef event) override {
    const Lock lock = enter("wait");
    if (captured_events.contains(event.handle)) {
      timeline.join(stream, captured_events.at(event.handle).lock());
    } else {
      timeline.enqueue(stream, nullptr, events.at(event.handle));
    }
  }

  bool done(EventRef event) override {
    const Lock lock = enter("done");
    return timeline.poll(events.at(event.handle));
  }

  void synchronize(EventRef event) override {
    Lock lock(mutex);
    timeline.finish(StepPointer(events.at(event.handle)), lock);
    maybe_fail("synchronize", Call::ordinary);
  }

  void copy(const Move& move, StreamRef stream) override {
    Lock lock = enter("copy");
    check_move(move);
    EXPECT_TRUE(move.is_plain());
    ++launches;
    const Device dst = move.dst.device;
    const Device src = move.src.device;
    EXPECT_FALSE(timeline.recording(stream) && (dst == Device::cpu() || src == Device::cpu()));
    EXPECT_TRUE(reaches(stream, dst) || reaches(stream, src));
    if (src == Device::cpu()) {  // The driver may read pageable memory at once.
      const std::byte* const first = detail::pointer_to(move.src.start);
      link_bytes += move.src_bytes();
      timeline.enqueue(stream, [this, to = extent_of(move, Role::dst),
                                bytes = std::vector(first, first + move.src_bytes())] {
        std::memcpy(memory.backing(to).writable_data(), bytes.data(), bytes.size());
      });
      return;
    }
    const StepPointer step = enqueue_move(move, stream);
    if (dst == Device::cpu()) {
      timeline.finish(step, lock);
    }
  }

  void run(const Move& move, StreamRef stream) override {
    const Lock lock = enter("run");
    ++launches;
    run_kernel(move, stream);
  }

  void run_list(std::span<const Move> moves, StreamRef stream) override {
    const Lock lock = enter("run_list");
    ++launches;
    for (const Move& move : moves) {
      EXPECT_TRUE(move.is_flat());
      EXPECT_LE(std::max(move.dst_bytes(), move.src_bytes()), detail::max_listed_bytes);
      run_kernel(move, stream);
    }
  }

  void decode(const detail::Decoding& decoding, StreamRef stream) override {
    const Lock lock = enter("decode");
    ++launches;
    EXPECT_TRUE(detail::gpu_decodes_to(decoding.dst.dtype));
    EXPECT_TRUE(decoding.losses == nullptr || memory.locate(decoding.losses, 1) == Device::pinned())
        << "a kernel can't reach its losses";
    timeline.enqueue(stream, [this, decoding, stream] { decode_behind(decoding, stream); });
  }

  void look_up(const detail::Decoding& weight, const detail::Lookup& rows,
               StreamRef stream) override {
    const Lock lock = enter("look_up");
    ++launches;
    EXPECT_TRUE(detail::gpu_decodes_to(weight.dst.dtype));
    timeline.enqueue(stream, [this, weight, rows, stream] {
      const Span indices =
          memory.backing(Span(rows.indices, rows.count, Device::cuda(stream.device)));
      for (std::size_t at = 0; at < rows.count; ++at) {
        const auto row =
            static_cast<std::size_t>(static_cast<const std::int64_t*>(indices.data())[at]);
        detail::Decoding one = weight.columns == rows.row_size
                                   ? weight.part(row, 1, 0, rows.row_size)
                                   : weight.part(0, 1, row * rows.row_size, rows.row_size);
        one.dst.start = detail::stepped(weight.dst.start, at * rows.row_size, weight.column_stride);
        decode_behind(one, stream);
      }
    });
  }

  /// Decodes on the host, from and to the memory behind the GPU's addresses.
  void decode_behind(detail::Decoding decoding, StreamRef stream) {
    const auto behind = [&](std::uintptr_t address) {
      const Span first(detail::pointer_to(address), 1, DType::uint8, Device::cuda(stream.device));
      return detail::address(memory.backing(first).data());
    };
    decoding.dst.start = behind(decoding.dst.start);
    decoding.dst.device = Device::cpu();
    for (const auto member : detail::Quantised::planes) {
      detail::Plane& plane = decoding.weight.*member;
      plane.start = plane.cell_bytes != 0 ? behind(plane.start) : 0;
    }
    cpu::decode(decoding);
  }

  void measure_lossless(const detail::lossless::Source& source, std::uint64_t* escape_words,
                        StreamRef stream) override {
    const Lock lock = enter("measure_lossless");
    EXPECT_NE(source.size, 0U);
    EXPECT_EQ(memory.locate(escape_words, sizeof(*escape_words)), Device::pinned())
        << "a kernel can't reach its result";
    timeline.enqueue(stream, [this, source, escape_words, stream] {
      *escape_words = cpu::measure_lossless(source_behind(source, stream));
    });
  }

  void encode_lossless(const detail::lossless::Source& source, std::span<std::uint8_t> dst,
                       StreamRef stream) override {
    const Lock lock = enter("encode_lossless");
    const Device device = memory.locate(dst.data(), dst.size());
    EXPECT_TRUE(reaches(stream, device)) << "a kernel can't reach its memory";
    EXPECT_EQ(detail::address(dst.data()) % detail::lossless::alignment, 0U);
    link_bytes += device.is_cuda() ? 0 : dst.size();
    timeline.enqueue(stream, [this, source, dst, device, stream] {
      cpu::encode_lossless(source_behind(source, stream),
                           array_behind(dst.data(), dst.size(), device));
    });
  }

  void decode_lossless(const detail::lossless::Expansion& expansion, StreamRef stream) override {
    const Lock lock = enter("decode_lossless");
    ++launches;
    EXPECT_NE(expansion.row_count * expansion.row_size, 0U);
    timeline.enqueue(stream, [this, expansion, gpu = Device::cuda(stream.device)] {
      detail::lossless::Expansion behind = expansion;
      behind.encoded =
          array_behind(behind.encoded, detail::lossless::escapes_start(behind.size), gpu);
      behind.rows =
          behind.rows != nullptr ? array_behind(behind.rows, behind.row_count, gpu) : nullptr;
      behind.dst = array_behind(behind.dst, behind.row_count * behind.row_size, gpu);
      cpu::decode_lossless(behind);
    });
  }

  template <class T>
  T* array_behind(T* data, std::size_t count, Device device) const {
    const Span bytes = memory.backing(Span(data, count * sizeof(T), DType::uint8, device));
    return reinterpret_cast<T*>(detail::pointer_to(detail::address(bytes.data())));
  }

  detail::lossless::Source source_behind(const detail::lossless::Source& source,
                                         StreamRef stream) const {
    const Device gpu = Device::cuda(stream.device);
    EXPECT_EQ(detail::address(source.numbers) % detail::lossless::alignment, 0U);
    return {array_behind(source.numbers, source.size, gpu), source.size,
            array_behind(source.headers, detail::lossless::blocks_for(source.size), gpu)};
  }

  void fill(const Span& dst, const Scalar& value, StreamRef stream) override {
    const Lock lock = enter("fill");
    EXPECT_TRUE(reaches(stream, dst.device())) << "a kernel can't reach its memory";
    timeline.enqueue(stream, [this, dst, value] { cpu::fill(memory.backing(dst), value); });
  }

  void compute_crcs(std::span<detail::CrcTile> tiles, StreamRef stream) override {
    const Lock lock = enter("compute_crcs");
    EXPECT_FALSE(tiles.empty());
    EXPECT_EQ(memory.locate(tiles.data(), tiles.size_bytes()), Device::pinned())
        << "a kernel can't reach its tiles";
    timeline.enqueue(stream, [this, tiles, gpu = Device::cuda(stream.device)] {
      for (detail::CrcTile& tile : tiles) {
        const Span bytes = memory.backing(Span(tile.data, tile.size, DType::uint8, gpu));
        tile.crc = static_cast<std::uint32_t>(
            crc32_z(0, static_cast<const Bytef*>(bytes.data()), tile.size));
      }
    });
  }

  void run_kernel(const Move& move, StreamRef stream) {
    check_move(move);
    for (const detail::Side& side : {move.dst, move.src}) {
      EXPECT_TRUE(reaches(stream, side.device)) << "a kernel can't reach its memory";
      EXPECT_TRUE(side.rows == nullptr || reaches(stream, memory.locate(side.rows, 1)))
          << "a kernel can't reach its indices";
    }
    EXPECT_TRUE(move.losses == nullptr || memory.locate(move.losses, 1) == Device::pinned())
        << "a kernel can't reach its losses";
    enqueue_move(move, stream);
  }

  StepPointer enqueue_move(const Move& move, StreamRef stream) {
    if (move.dst.device.is_cuda() != move.src.device.is_cuda()) {
      link_bytes += move.dst.device.is_cuda() ? move.src_bytes() : move.dst_bytes();
    }
    return timeline.enqueue(stream, [this, move] { cpu::run(on_backing(move)); });
  }

  /// The same move, in the host's memory that stands behind its addresses.
  Move on_backing(Move move) const {
    for (const Role role : {Role::dst, Role::src}) {
      detail::Side& side = role == Role::dst ? move.dst : move.src;
      if (side.rows != nullptr) {
        const Span rows(side.rows, move.axes[0].length, memory.locate(side.rows, 1));
        side.rows = static_cast<const std::int64_t*>(memory.backing(rows).data());
      }
      const Span all = extent_of(move, role);
      side.start += detail::address(memory.backing(all).data()) - detail::address(all.data());
      side.device = Device::cpu();
    }
    return move;
  }

  void maybe_fail(const char* name, Call call) const {
    if (fails != nullptr && fails(call)) {
      throw DeviceError(fmt::format("simulated: {} failed", name));
    }
  }

  Lock enter(const char* name, Call call = Call::ordinary) {
    Lock lock(mutex);
    maybe_fail(name, call);
    return lock;
  }

  Mutex mutex;
  Memory memory;
  Timeline timeline;
  std::map<void*, StepPointer> events;
  std::map<void*, std::weak_ptr<Recording>> captured_events;
  std::set<std::pair<int, int>> peers;
  std::uintptr_t last_event = 0;
  bool (*fails)(Call) = nullptr;
  std::size_t link_bytes = 0;
  std::size_t allocations = 0;
  std::size_t launches = 0;
  std::size_t failed_checks = 0;
  std::size_t gates = 0;
  bool pins_files = true;
  std::size_t file_bytes_pinned = 0;
};

Gpus& gpus() {
  static auto* const instance = new Gpus;
  return *instance;
}

}  // namespace

Held held() {
  for (const Device device : {Device::cuda(0), Device::cuda(1), Device::pinned()}) {
    default_pool(device)->trim();
  }
  Lock lock(gpus().mutex);
  gpus().timeline.finish_all(lock);
  const Memory& memory = gpus().memory;
  return {memory.used_bytes(0) + memory.used_bytes(1), memory.pinned_bytes(),
          gpus().timeline.stream_count(), gpus().events.size(), memory.reservations()};
}

std::size_t set_capacity(std::size_t bytes) {
  const Lock lock(gpus().mutex);
  return std::exchange(gpus().memory.capacity, bytes);
}

void set_current_device(int device) { current = device; }

void fail_calls(bool (*fails)(Call)) {
  const Lock lock(gpus().mutex);
  gpus().fails = fails;
}

bool is_running() { return Mutex::is_held_here; }

std::string profile(const std::function<void()>& work) {
  std::string ranges;
  profile_of_thread = &ranges;
  EXPECT_NO_THROW(work());
  profile_of_thread = nullptr;
  return ranges;
}

std::size_t link_bytes() {
  const Lock lock(gpus().mutex);
  return gpus().link_bytes;
}

std::size_t file_bytes_pinned() {
  const Lock lock(gpus().mutex);
  return gpus().file_bytes_pinned;
}

void allow_pinning_files(bool allows) {
  const Lock lock(gpus().mutex);
  gpus().pins_files = allows;
}

bool is_open_to_peer(int device, int peer) {
  const Lock lock(gpus().mutex);
  return gpus().peers.contains({device, peer});
}

std::size_t allocations() {
  const Lock lock(gpus().mutex);
  return gpus().allocations;
}

std::size_t launches() {
  const Lock lock(gpus().mutex);
  return gpus().launches;
}

}  // namespace tonnage::simulated

tonnage::detail::Backend& tonnage::detail::backend() { return simulated::gpus(); }

tonnage::detail::Profiled::Profiled(const char* name, std::size_t bytes) noexcept {
  if (simulated::profile_of_thread != nullptr) {
    *simulated::profile_of_thread += std::string("(") + name + " " + std::to_string(bytes);
  }
}

tonnage::detail::Profiled::~Profiled() {
  if (simulated::profile_of_thread != nullptr) {
    *simulated::profile_of_thread += ")";
  }
}

namespace tonnage::test {

using simulated::gpus;
using simulated::Lock;

struct Gate::State {
  simulated::StepPointer step;
};

Gate::Gate(const Stream& stream) : state_(std::make_shared<State>()) {
  const Lock lock(gpus().mutex);
  state_->step = gpus().timeline.enqueue(detail::native(stream), [] {});
  state_->step->held = true;
  ++gpus().gates;
}

Gate::~Gate() { open(); }

void Gate::open() {
  const Lock lock(gpus().mutex);
  gpus().gates -= state_->step->held ? 1 : 0;
  gpus().timeline.release(*state_->step);
}

void slow_work(const Stream& stream) {
  const Lock lock(gpus().mutex);
  gpus().timeline.enqueue(detail::native(stream), [] {});
}

void foreign_fill(void* data, std::size_t bytes, std::uint8_t value, const Stream& stream) {
  const Span span(data, bytes, DType::uint8, stream.device());
  const Lock lock(gpus().mutex);
  gpus().timeline.enqueue(detail::native(stream), [=] {
    std::memset(gpus().memory.backing(span).writable_data(), value, bytes);
  });
}

struct Graph::State {
  std::shared_ptr<simulated::Recording> recording = std::make_shared<simulated::Recording>();
};

Graph::Graph(const Stream& stream, const std::function<void()>& work)
    : state_(std::make_shared<State>()) {
  const detail::StreamRef ref{stream.device().index(), stream.handle()};
  Lock lock(gpus().mutex);
  gpus().timeline.join(ref, state_->recording);
  lock.unlock();
  EXPECT_NO_THROW(work());
  lock.lock();
  gpus().timeline.end_capture(*state_->recording);
}

void Graph::launch(const Stream& stream) const {
  const Lock lock(gpus().mutex);
  gpus().timeline.enqueue(detail::native(stream), [recording = state_->recording] {
    for (const auto& work : recording->work) {
      work();
    }
  });
}

void check_on_gpu(const void* data, std::size_t bytes, std::uint8_t value, const Stream& stream) {
  const Span span(data, bytes, DType::uint8, stream.device());
  const Lock lock(gpus().mutex);
  gpus().timeline.enqueue(detail::native(stream), [=] {
    const auto* const first = static_cast<const std::uint8_t*>(gpus().memory.backing(span).data());
    gpus().failed_checks +=
        *first != value || std::memcmp(first, first + 1, bytes - 1) != 0 ? 1 : 0;
  });
}

std::size_t failed_checks() {
  Lock lock(gpus().mutex);
  gpus().timeline.finish_all(lock);
  return std::exchange(gpus().failed_checks, 0);
}

void* create_foreign_stream() {
  const Lock lock(gpus().mutex);
  return gpus().timeline.create_stream(0).handle;
}

void destroy_foreign_stream(void* handle) { gpus().destroy(detail::StreamRef{0, handle}); }

}  // namespace tonnage::test
