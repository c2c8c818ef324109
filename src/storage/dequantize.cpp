#include "storage/dequantize.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/packed.hpp>

#include "core/profiled.hpp"
#include "core/stream_state.hpp"
#include "encodings/codecs.hpp"
#include "storage/decompress.hpp"
#include "storage/operands.hpp"
#include "transfer/run.hpp"

namespace tonnage {
namespace detail {
namespace {

/// A kernel counts a part's columns in 32 bits.
constexpr std::size_t most_columns = std::size_t{1} << 30;

void require_float(DType dtype) {
  if (!is_real_float(dtype)) {
    throw TypeError(fmt::format("dequantize gives a float dtype, and {} is not one", name(dtype)));
  }
}

std::size_t row_size_of(const Packing& packing) {
  return packing.shape.empty() ? 1 : packing.size() / std::max<std::size_t>(packing.shape[0], 1);
}

/// The index on the weight's first axis of a part's first number.
std::size_t first_row_of(const Decoding& part, std::size_t row_size) {
  return part.dst.start / row_size;
}

/// Whether no part spans two indices on the first axis, as in a stack of experts.
bool has_parts_in_rows(const Packing& packing) {
  const std::size_t row_size = row_size_of(packing);
  return std::ranges::all_of(packing.parts, [&](const Decoding& part) {
    const std::size_t last = stepped(stepped(part.dst.start, part.rows() - 1, part.row_stride),
                                     part.columns - 1, part.column_stride);
    return last / row_size == first_row_of(part, row_size);
  });
}

/// A copy of the numbers that lie at `src`, or a gather if there are `rows`. Making it checks them.
transfer::Batch copy_of_numbers(const Elements& dst, const Side& src, Layout layout,
                                const Indices* rows) {
  const Elements numbers(src, Encoding::of(src.dtype), std::move(layout), false);
  transfer::Batch batch;
  rows != nullptr ? batch.add_rows(dst, numbers, Role::src, *rows) : batch.add(dst, numbers);
  return batch;
}

void run_decoding(transfer::Batch batch, const Stream& stream) {
  transfer::run(transfer::plan_here(std::move(batch), stream), {{stream}});
}

/// Decodes the parts as they are, without the packing's turn, to contiguous memory. If there are
/// `rows`, the packing `has_parts_in_rows`. Otherwise the whole weight counts as one row.
void decode_parts(const PackedBlock& block, const Side& dst, const Indices* rows,
                  const Stream& stream) {
  const std::size_t row_size = rows != nullptr ? row_size_of(block.packing) : block.packing.size();
  const Encoding& encoding = Encoding::of(dst.dtype);
  std::deque<Decoding> sources;  // The moves point to their weights.
  transfer::Batch batch;
  for (std::size_t at = 0; at < (rows != nullptr ? rows->size() : 1); ++at) {
    const std::size_t row = rows != nullptr ? static_cast<std::size_t>((*rows)[at]) : 0;
    Side numbers = dst;  // Where the weight's first number would go.
    numbers.start = stepped(dst.start, (at - row) * row_size, dst.element_bytes());
    for (const Decoding& part : block.packing.parts) {
      if (first_row_of(part, row_size) == row) {
        const Decoding& source = sources.emplace_back(placed(part, block.start, numbers));
        Side from = side_of(source.weight, dst.dtype, block.device);
        from.start = part.first_column * element_size(dst.dtype);
        const auto width = static_cast<std::ptrdiff_t>(part.weight.columns);
        const Layout to{{part.rows(), part.row_stride}, {part.columns, part.column_stride}};
        batch.add({source.dst, encoding, to, true},
                  {from, encoding, {{part.rows(), width}, {part.columns, 1}}, false});
      }
    }
  }
  run_decoding(std::move(batch), stream);
}

/// For what no kernel does at once: decodes all numbers beside the block, and copies from there.
void decode_through_buffer(const PackedBlock& block, const Elements& dst, const Indices* rows,
                           const Stream& stream) {
  const Packing& packing = block.packing;
  const bool is_on_gpu = block.device.is_cuda();
  const Device device = is_on_gpu ? block.device : Device::cpu();
  const DType dtype =
      !is_on_gpu || gpu_decodes_to(dst.side.dtype) ? dst.side.dtype : DType::float32;
  const Stream own = is_on_gpu && stream && stream.device() == device ? stream : Stream();
  transfer::wait_for(own ? Stream() : stream);
  const Storage buffer(packing.size(), dtype, device, own);
  const Side numbers = side_of(buffer.data(), dtype, device);
  decode_parts(block, numbers, nullptr, own);
  const Layout layout = packing.turn.value_or(Layout::row_major(packing.shape));
  run_decoding(copy_of_numbers(dst, numbers, layout, rows), own);
}

/// Makes the checks of a copy or a gather from the weight's numbers to `dst`.
void check_destination(const Packing& packing, const Elements& dst, const Indices* rows) {
  require_float(dst.side.dtype);
  const Side nowhere{.file = Side::in_tensor, .dtype = dst.side.dtype};
  copy_of_numbers(dst, nowhere, Layout::row_major(packing.shape), rows);
}

}  // namespace

void decode_packed(const PackedBlock& block, const Elements& dst, const Indices* rows,
                   const Stream& stream) {
  const Packing& packing = block.packing;
  check_destination(packing, dst, rows);
  if (dst.size == 0) {
    return;
  }
  const Profiled scope("dequantize", packing.stored_bytes);
  if (packing.is_lossless) {
    decompress(block, dst, rows, stream);
    return;
  }
  const bool has_kernel =
      !packing.turn && (!block.device.is_cuda() ||
                        (block.device == dst.side.device && gpu_decodes_to(dst.side.dtype)));
  if (has_kernel && packing.is_row_major()) {
    const Quantised weight = placed(packing.parts[0], block.start, {}).weight;
    const Side src = side_of(weight, dst.side.dtype, block.device);
    run_decoding(copy_of_numbers(dst, src, Layout::row_major(packing.shape), rows), stream);
  } else if (has_kernel && dst.is_contiguous() && (rows == nullptr || has_parts_in_rows(packing))) {
    decode_parts(block, dst.side, rows, stream);
  } else {
    decode_through_buffer(block, dst, rows, stream);
  }
}

void decode_in_place(const PackedBlock& block, const Span& dst, const std::optional<Span>& rows,
                     const Stream& stream) {
  const Packing& packing = block.packing;
  const std::size_t row_size = row_size_of(packing);
  if (const std::size_t size = rows ? rows->size() * row_size : packing.size();
      dst.size() != size) {
    refuse_sizes(dst.size(), size);
  }
  if (packing.is_lossless && block.device.is_cuda() && dst.dtype() == DType::bfloat16 &&
      dst.size() != 0) {
    launch_decompress(block, dst.writable_data(), rows, stream);
    return;
  }
  const Side numbers = side_of(dst.data(), dst.dtype(), dst.device());
  const bool has_kernel = block.device.is_cuda() && !packing.is_lossless &&
                          gpu_decodes_to(dst.dtype()) && !packing.turn && dst.size() != 0;
  if (has_kernel && !rows) {
    for (const Decoding& part : packing.parts) {
      backend().decode(placed(part, block.start, numbers), native(stream));
    }
    return;
  }
  if (has_kernel && packing.is_row_major()) {
    const Decoding& part = packing.parts[0];
    if (part.columns == row_size ||
        (part.rows() == 1 && part.columns <= most_columns && row_size % codecs::unit_size == 0)) {
      backend().look_up(placed(part, block.start, numbers),
                        {static_cast<const std::int64_t*>(rows->data()), rows->size(), row_size},
                        native(stream));
      return;
    }
  }
  const Indices indices = rows ? Operands(stream).read_indices(*rows) : Indices();
  decode_packed(block, Elements(dst), rows ? &indices : nullptr, stream);
}

}  // namespace detail

namespace {

std::shared_ptr<const detail::Packing> packing_of_array(const Array& blocks) {
  const Encoding& encoding = blocks.encoding();
  if (!encoding.codec) {
    throw TypeError(encoding.has_scales
                        ? fmt::format("Tonnage carries {}, but can't decode it", encoding.name)
                        : fmt::format("an array of {} holds no scales; to decode such a weight, "
                                      "load it with dequantize",
                                      encoding.name));
  }
  return std::make_shared<detail::Packing>(
      detail::packing_of_blocks(encoding, blocks.shape_of_numbers(), DType::float32));
}

}  // namespace

Packed::Packed(const Array& blocks) : Packed(blocks.storage(), packing_of_array(blocks)) {}

Packed::Packed(const Storage& bytes, std::shared_ptr<const detail::Packing> packing)
    : bytes_(bytes.view(DType::uint8)), packing_(std::move(packing)) {
  if (!packing_ || packing_->bytes != bytes_.size()) {
    throw ValueError("these bytes aren't those of the packed weight");
  }
}

const Shape& Packed::shape() const noexcept { return packing_->shape; }
DType Packed::dtype() const noexcept { return packing_->dtype; }
std::string_view Packed::encoding() const noexcept { return packing_->encoding; }
std::size_t Packed::nbytes() const noexcept { return packing_->stored_bytes; }

void dequantize_into(const Operand& dst, const Packed& weight, const std::optional<Operand>& rows,
                     const Stream& stream) {
  const Device device = std::visit([](const auto& side) { return side.device(); }, dst);
  if (weight.device().is_cuda() && detail::resolve(device) != weight.device()) {
    const Packed moved = weight.to(device, stream);  // The stored bytes are the fewer.
    transfer::wait_for(stream);
    dequantize_into(dst, moved, rows, stream && stream.device() == device ? stream : Stream());
    return;
  }
  detail::Operands operands(stream);
  const detail::Indices indices = rows ? operands.read_indices(*rows) : detail::Indices();
  const detail::Side block = operands.elements_of(&weight.bytes()).side;
  detail::decode_packed({*weight.packing(), block.start, block.device},
                        operands.elements_of(detail::refer_to(dst)), rows ? &indices : nullptr,
                        stream);
}

Array dequantize(const Packed& weight, Device device, std::optional<DType> dtype,
                 const Stream& stream) {
  detail::require_float(dtype.value_or(weight.dtype()));
  device = detail::resolve(device);
  const bool is_own = !stream || !device.is_cuda() || stream.device() == device;
  const Array result(weight.shape(), dtype.value_or(weight.dtype()), device,
                     is_own ? stream : Stream());
  dequantize_into(result, weight, {}, stream);
  return result;
}

Array dequantize(const Array& array, Device device, DType dtype, const Stream& stream) {
  return dequantize(Packed(array), device, dtype, stream);
}

}  // namespace tonnage
