#include "residency/homes.hpp"

#include <fmt/format.h>

#include <map>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/wait_hook.hpp>

#include "checkpoint/packed.hpp"
#include "storage/compress.hpp"
#include "storage/operands.hpp"
#include "transfer/run.hpp"

namespace tonnage::residency {

namespace {

/// Allocators round a block's size up to a multiple of this.
constexpr std::size_t allocation_unit = 512;

}  // namespace

Home::Home(Weight weight)
    : name(std::move(weight.name)),
      expert_layer(weight.expert_layer),
      is_table(weight.is_table && !expert_layer),
      may_compress_(weight.may_compress && !is_table) {
  std::shared_ptr<const detail::Packing> in_files;
  const Encoding* encoding = nullptr;
  if (const auto* const packed = std::get_if<Packed>(&weight.home)) {
    packing = packed->packing();
    shape = packed->shape();
    encoding = &Encoding::of(packed->dtype());
    settle_in(packed->bytes());
  } else if (const auto* const view = std::get_if<View>(&weight.home)) {
    memory_ = *view;
    shape = view->shape();
    encoding = &view->encoding();
  } else {
    contents_ = detail::CheckpointAccess::contents_of(std::get<Checkpoint>(weight.home));
    tensor_ = contents_->number_of(name);
    shape = contents_->tensors[tensor_].shape;
    encoding = elements_in_file(*contents_, tensor_).encoding;
    in_files = pack(*contents_, tensor_, encoding->dtype);
    packing = weight.stays_packed ? in_files : nullptr;
  }
  dtype = weight.dtype.value_or(encoding->dtype);
  if (!encoding->is_plain || (packing && !detail::is_real_float(dtype))) {
    throw TypeError(fmt::format("weight {} holds {}, and can't be given as {}{}",
                                detail::quote(name), packing ? packing->encoding : encoding->name,
                                tonnage::name(dtype),
                                encoding->codec ? "; open its checkpoint with dequantize" : ""));
  }
  bytes = packing ? packing->bytes : detail::byte_size(Layout::row_major(shape).size(), dtype);
  // The narrower dtype is the one that crosses.
  link_bytes = in_files || packing
                   ? (in_files ? in_files : packing)->stored_bytes
                   : std::min(bytes, bytes / element_size(dtype) * element_size(encoding->dtype));
  if (memory_) {  // Fetches follow no stream, so the work that fills the memory must end now.
    detail::Operands(Stream()).elements_of(&*memory_);
    transfer::follow(memory_->device(), {});
  }
}

Need Home::need() const {
  const std::size_t decoded = packing ? detail::byte_size(packing->size(), dtype) : 0;
  return {detail::round_up(bytes, allocation_unit), detail::round_up(decoded, allocation_unit),
          expert_layer, is_table};
}

bool Home::is_queued(Device device) const {
  return device.is_cuda() && (is_pinned() || (memory_ && memory_->device() == device));
}

const Storage* Home::storage_on(Device device) const {
  const bool is_there =
      stored_ && (stored_->device() == device || (is_pinned() && !device.is_cuda()));
  return is_there ? &*stored_ : nullptr;
}

detail::Elements Home::elements_in(const Span& stored) const {
  const DType element = packing ? DType::uint8 : dtype;
  return {detail::side_of(stored.data(), element, stored.device()), Encoding::of(element),
          Layout::row_major(packing ? Shape{bytes} : shape), true};
}

void Home::add_read(checkpoint::ReadBatch& batch, const Span& dst) const {
  packing ? batch.add_packed(elements_in(dst), *packing)
          : batch.add(tensor_, elements_in(dst), elements_in_file(*contents_, tensor_));
}

void Home::settle_in(const Storage& stored) {
  memory_ = packing ? View(stored, {{stored.size(), 1}})
                    : View(stored.view(dtype), Layout::row_major(shape));
  stored_ = stored;
  contents_.reset();
  link_bytes = packing ? packing->stored_bytes : bytes;
}

void Home::fetch(const Span& dst, const transfer::Ordering& ordering,
                 transfer::Meter* meter) const {
  if (!memory_) {
    checkpoint::ReadBatch batch(contents_, 1, false);
    add_read(batch, dst);
    batch.ranges().refuse_removed_files();
    batch.run(ordering, meter, false);
    return;
  }
  transfer::Batch batch;
  batch.add(elements_in(dst),
            {detail::side_of(memory_->data(), memory_->dtype(), memory_->device()),
             memory_->encoding(), memory_->layout(), false});
  transfer::run(transfer::plan_here(std::move(batch), ordering.stream), {ordering, meter});
}

void Home::move(std::span<Home* const> homes, const std::shared_ptr<Allocator>& allocator,
                bool may_lack) {
  std::vector<Storage> places;
  std::vector<Span> dsts;
  try {
    for (const Home* const home : homes) {
      detail::WaitHook::poll();
      dsts.push_back(detail::bytes_of(places.emplace_back(home->bytes, DType::uint8, allocator)));
    }
  } catch (const OutOfMemoryError&) {
    if (!may_lack) {
      throw;
    }
  }
  fill(homes, dsts);
  for (std::size_t at = 0; at < places.size(); ++at) {
    homes[at]->settle_in(places[at]);
  }
}

void Home::compress(std::span<Home* const> homes, Device device, std::size_t scratch_bytes,
                    const std::shared_ptr<Allocator>& allocator) {
  std::vector<Shape> shapes;
  for (const Home* const home : homes) {
    shapes.push_back(home->shape);
  }
  const auto results = detail::compress(
      shapes,
      [&](std::size_t first, std::span<const Span> dsts) { fill(homes.subspan(first), dsts); },
      device, scratch_bytes, allocator);
  for (std::size_t at = 0; at < homes.size(); ++at) {
    if (const std::optional<Packed>& packed = results[at]) {
      homes[at]->packing = packed->packing();
      homes[at]->bytes = packed->bytes().size();
      homes[at]->settle_in(packed->bytes());
    }
  }
}

/// Writes the stored forms of the first homes, with one job for those of each checkpoint.
void Home::fill(std::span<Home* const> homes, std::span<const Span> dsts) {
  // The homes of one model may be views of one checkpoint, each with a list of its own.
  std::map<const checkpoint::OpenedFiles*, checkpoint::ReadBatch> reads;
  for (std::size_t at = 0; at < dsts.size(); ++at) {
    if (const auto& contents = homes[at]->contents_) {
      const auto batch = reads.try_emplace(contents->opened.get(), contents, dsts.size(), false);
      homes[at]->add_read(batch.first->second, dsts[at]);
    } else {
      homes[at]->fetch(dsts[at], {}, nullptr);
    }
  }
  transfer::Meter meter("moving the weights", transfer::polling_hooks(), SIZE_MAX);
  for (auto& [files, batch] : reads) {
    batch.run({}, &meter, false);
  }
}

void Home::read_rows(const Operand& dst, const Operand& rows, const Stream& stream) const {
  if (memory_) {
    packing ? dequantize_into(dst, Packed(stored_.value(), packing), rows, stream)
            : gather(dst, *memory_, rows, stream);
    return;
  }
  detail::Operands operands(stream);
  checkpoint::ReadBatch batch(contents_, 1, false);
  batch.add(tensor_, operands.elements_of(detail::refer_to(dst)),
            elements_in_file(*contents_, tensor_), operands.read_indices(rows));
  batch.ranges().refuse_removed_files();
  batch.run({stream}, nullptr, false);
}

}  // namespace tonnage::residency
