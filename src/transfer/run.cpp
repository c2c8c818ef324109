#include "transfer/run.hpp"

#include <algorithm>
#include <array>
#include <list>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/wait_hook.hpp>
#include <vector>

#include "core/profiled.hpp"
#include "core/scratch.hpp"
#include "core/stream_state.hpp"
#include "cpu/permute.hpp"
#include "encodings/quantised.hpp"
#include "memory/block.hpp"
#include "memory/defaults.hpp"
#include "memory/sleep.hpp"
#include "os/workers.hpp"
#include "transfer/announce.hpp"
#include "transfer/bounce.hpp"
#include "transfer/decode.hpp"
#include "transfer/enqueue.hpp"
#include "transfer/file_upload.hpp"
#include "transfer/host.hpp"
#include "transfer/interleaved.hpp"
#include "transfer/pipeline.hpp"
#include "transfer/quantise.hpp"
#include "transfer/write.hpp"

namespace tonnage::transfer {
namespace {

using detail::backend;

bool uses_a_stream(Route route) { return route >= Route::driver; }

void copy_small(const Move& move, const Stream& stream, const Context& context) {
  const bool up = move.dst.device.is_cuda();
  const DType dtype = up ? move.dst.dtype : move.src.dtype;
  const auto buffer = detail::scratch(move.size() * element_size(dtype));
  const auto [in, out] =
      through_buffer(move, detail::side_of(buffer.get(), dtype, Device::cpu()), Role::dst);
  if (up) {
    stream.synchronize();  // Earlier work, such as a host callback, may write the source.
    move_to_host(in, context, cpu::Stores::cached);
  }
  backend().copy(up ? out : in, detail::native(stream));
  stream.synchronize();
  if (!up) {
    cpu::run(out);
  }
}

/// For the routes that use a stream. `order` is the caller's, if it has given one.
void run_on_stream(Route route, std::span<const Move> moves, const Stream& order,
                   const Context& context) {
  const bool is_queued = static_cast<bool>(context.ordering.stream);
  if (route == Route::small) {
    copy_small(moves[0], order, context);
    return;
  }
  if (route == Route::driver) {
    if (is_queued && moves[0].src.device == Device::cpu()) {
      order.synchronize();  // The driver may read pageable memory at once.
    }
    backend().copy(moves[0], detail::native(order));
  } else if (route == Route::peer) {
    for (const Move& move : moves) {
      run_between_peers(move, order);
    }
  } else {
    enqueue(moves, detail::native(order));
  }
  if (!is_queued || route == Route::driver) {
    order.synchronize();
  }
}

/// Puts the indices that a GPU will read in its memory, for as long as the result lives.
std::list<memory::Block> upload_indices(Stage& stage, const Stream& order) {
  std::list<memory::Block> blocks;
  for (Move& move : stage.moves) {
    for (detail::Side* const side : {&move.dst, &move.src}) {
      if (side->rows != nullptr && (side->device.is_cuda() || stage.route == Route::queued)) {
        const Device gpu = side->device.is_cuda() ? side->device : order.device();
        const Stream stream = order && order.device() == gpu ? order : Stream();
        const Span on_host(side->rows, move.axes[0].length);
        auto* const rows = reinterpret_cast<std::int64_t*>(
            blocks.emplace_back(memory::scratch_allocator(gpu), on_host.nbytes(), stream).data());
        transfer::copy(Span(rows, on_host.size(), gpu), on_host, stream);
        side->rows = rows;
      }
    }
  }
  return blocks;
}

/// The stream that work between two devices follows, and is queued on if it `needs_stream`.
Stream choose_order(Device dst, Device src, bool needs_stream, const Ordering& ordering) {
  if (ordering.is_detached) {
    return needs_stream ? Stream(dst.is_cuda() ? dst : src) : Stream();
  }
  return stream_for(dst, src, ordering.stream);
}

bool is_queued(const Shift& shift, const Ordering& ordering) {
  const Device dst = shift.dst.side.device;
  return dst.is_cuda() ||
         (ordering.stream && dst == Device::pinned() && shift.src.side.device == dst);
}

/// Waits for the earlier work on each device that a stage writes to a file from.
void follow_sources(const Stage& stage, const Stream& stream) {
  std::vector<Device> devices;
  for (const Move& move : stage.moves) {
    if (std::count(devices.begin(), devices.end(), move.src.device) == 0) {
      follow(devices.emplace_back(move.src.device), stream);
    }
  }
}

/// For the routes that have no chunks. A job runs them piece by piece, so that it can show its
/// progress and be cancelled.
template <class Run>
void in_counted_pieces(const Stage& stage, const Context& context, const Run& run) {
  if (context.meter == nullptr) {
    run(stage.moves);
    return;
  }
  constexpr std::size_t piece_bytes = 256 * detail::mib;
  std::vector<Move> piece;
  std::size_t bytes = 0;
  for (const Move& move : stage.moves) {
    const detail::Grid grid(move, {piece_bytes / element_size(move.src.dtype)});
    for (std::size_t number = 0; number < grid.count(); ++number) {
      bytes += piece.emplace_back(grid.tile(move, number)).src_bytes();
      if (bytes >= piece_bytes / 2 ||
          (&move == &stage.moves.back() && number + 1 == grid.count())) {
        run(std::exchange(piece, {}));
        context.meter->add(std::exchange(bytes, 0));
      }
    }
  }
}

void relay_moves(const Stage& stage, const Context& context) {
  in_counted_pieces(stage, context,
                    [](std::span<const Move> moves) { std::ranges::for_each(moves, relay); });
}

/// What runs a stage, for each route that uses no stream, in the order of `Route`.
constexpr std::array stage_runners{run_on_host, upload_or_pin, download,         write,
                                   quantise,    decode_to_gpu, read_interleaved, relay_moves};
static_assert(stage_runners.size() == static_cast<std::size_t>(Route::driver));

void run_stage(Stage& stage, const Stream& order, const Context& context) {
  const Ordering& ordering = context.ordering;
  if (!ordering.is_detached) {
    writes_files(stage.route) ? follow_sources(stage, ordering.stream)
                              : wait_for_other_gpu(stage.dst, stage.src, ordering.stream);
  }
  if (uses_a_stream(stage.route)) {
    in_counted_pieces(stage, context, [&](std::span<const Move> moves) {
      run_on_stream(stage.route, moves, order, context);
    });
    return;
  }
  wait_for(order);
  stage_runners.at(static_cast<std::size_t>(stage.route))(stage, context);
}

void keep_awake(const Plan& plan, memory::Awake& awake) {
  for (const Shift& shift : plan.shifts) {
    awake.keep(shift.dst.side.start);
  }
  for (const Stage& stage : plan.stages) {
    for (const Move& move : stage.moves) {
      for (const detail::Side* const side : {&move.dst, &move.src}) {
        if (side->quantised != nullptr ? side->quantised->codes.file == 0 : side->file == 0) {
          awake.keep(side->quantised != nullptr ? side->quantised->codes.start : side->start);
        }
      }
    }
  }
}

}  // namespace

Plan plan_here(Batch batch, const Stream& stream) {
  return plan(std::move(batch), {os::thread_count(), static_cast<bool>(stream)});
}

void run(Plan plan, const Context& context) {
  using User = memory::Awake::User;
  memory::Awake awake(context.ordering.is_detached ? User::part_of_a_job : User::call);
  if (memory::Awake::is_needed()) {
    keep_awake(plan, awake);
  }
  const detail::WaitHook hook([&context] {
    if (context.meter != nullptr) {
      context.meter->repeat();
    }
  });
  announce_reads(plan, context);
  const Ordering& ordering = context.ordering;
  std::vector<Stream> orders;  // All are chosen first, since a wrong stream is refused.
  for (const Shift& shift : plan.shifts) {
    orders.push_back(choose_order(shift.dst.side.device, shift.src.side.device,
                                  is_queued(shift, ordering), ordering));
  }
  for (const Stage& stage : plan.stages) {
    orders.push_back(choose_order(stage.dst, stage.src, uses_a_stream(stage.route), ordering));
  }
  auto order = orders.begin();
  for (const Shift& shift : plan.shifts) {
    const bool queued = is_queued(shift, ordering);
    wait_for(queued ? Stream() : *order);
    run_shift(shift, queued ? *order : Stream(), context.meter);
    wait_for(queued && !ordering.stream ? *order : Stream());
    ++order;
  }
  for (Stage& stage : plan.stages) {
    const auto indices =
        plan.indices.empty() ? std::list<memory::Block>() : upload_indices(stage, *order);
    run_stage(stage, *order++, context);
  }
}

void copy(const Span& dst, const Span& src, const Stream& stream) {
  const detail::Profiled scope("copy", src.nbytes());
  if (is_simple_pair(dst, src)) {
    const Move move = detail::flat_move(dst, src);
    memory::Awake awake;
    awake.keep(move.dst.start);
    awake.keep(move.src.start);
    const Route route = choose_route(move, {os::thread_count(), static_cast<bool>(stream)}, true);
    if (uses_a_stream(route)) {
      const Stream order = stream_for(dst.device(), src.device(), stream);
      wait_for_other_gpu(dst.device(), src.device(), stream);
      run_on_stream(route, {&move, 1}, order, {{stream}});
      return;
    }
    if (route == Route::host && std::max(dst.nbytes(), src.nbytes()) <= lone_host_bytes) {
      wait_for(stream_for(dst.device(), src.device(), stream));
      cpu::run(move);
      return;
    }
  }
  Batch batch;
  batch.add(dst, src);
  run(plan_here(std::move(batch), stream), {{stream}});
}

void fill(const Span& dst, const Scalar& value, const Stream& stream) {
  const detail::Profiled scope("fill", dst.nbytes());
  static_cast<void>(dst.writable_data());
  const Scalar element = value.to(dst.dtype());
  const Stream order = stream_for(dst.device(), dst.device(), stream);
  if (dst.size() == 0) {
    return;
  }
  memory::Awake awake;
  awake.keep(detail::address(dst.data()));
  if (dst.device().is_cuda() || (dst.device() == Device::pinned() && stream)) {
    backend().fill(dst, element, detail::native(order));
    if (!stream) {
      order.synchronize();
    }
  } else {
    wait_for(order);
    fill_on_host(dst, element);
  }
}

}  // namespace tonnage::transfer
