#include "residency/homes.hpp"

#include <fmt/format.h>

#include <map>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/wait_hook.hpp>

#include "checkpoint/packed.hpp"
#include "storage/operands.hpp"
#include "transfer/run.hpp"

namespace tonnage::residency {

Home::Home(Weight weight) : name(std::move(weight.name)) {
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
    packing = weight.stays_packed ? pack(*contents_, tensor_, encoding->dtype) : nullptr;
  }
  dtype = weight.dtype.value_or(encoding->dtype);
  if (!encoding->is_plain || (packing && !detail::is_real_float(dtype))) {
    throw TypeError(fmt::format("weight {} holds {}, and can't be given as {}{}",
                                detail::quote(name), packing ? packing->encoding : encoding->name,
                                tonnage::name(dtype),
                                encoding->codec ? "; open its checkpoint with dequantize" : ""));
  }
  bytes = packing ? packing->bytes : detail::byte_size(Layout::row_major(shape).size(), dtype);
  if (memory_) {  // Fetches follow no stream, so the work that fills the memory must end now.
    detail::Operands(Stream()).elements_of(&*memory_);
    transfer::follow(memory_->device(), {});
  }
}

bool Home::is_queued(Device device) const {
  return device.is_cuda() && (is_pinned() || (memory_ && memory_->device() == device));
}

const Storage* Home::storage_on(Device device) const {
  const bool is_there =
      stored_ && (stored_->device() == device || (is_pinned() && !device.is_cuda()));
  return is_there ? &*stored_ : nullptr;
}

detail::Elements Home::elements_in(const Storage& stored) const {
  const DType element = packing ? DType::uint8 : dtype;
  return {detail::side_of(stored.data(), element, stored.device()), Encoding::of(element),
          Layout::row_major(packing ? Shape{bytes} : shape), true};
}

void Home::add_read(checkpoint::ReadBatch& batch, const Storage& dst) const {
  packing ? batch.add_packed(elements_in(dst), *packing)
          : batch.add(tensor_, elements_in(dst), elements_in_file(*contents_, tensor_));
}

void Home::settle_in(const Storage& stored) {
  memory_ = packing ? View(stored, {{stored.size(), 1}})
                    : View(stored.view(dtype), Layout::row_major(shape));
  stored_ = stored;
  contents_.reset();
}

void Home::fetch(const Storage& dst, const transfer::Ordering& ordering,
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
  try {
    for (const Home* const home : homes) {
      detail::WaitHook::poll();
      places.emplace_back(home->bytes, DType::uint8, allocator);
    }
  } catch (const OutOfMemoryError&) {
    if (!may_lack) {
      throw;
    }
  }
  const transfer::Report report = [](std::size_t /*done*/, std::size_t /*total*/) {
    detail::WaitHook::poll();
    return true;
  };
  transfer::Meter meter("moving the weights", report, SIZE_MAX);
  std::map<const checkpoint::Contents*, checkpoint::ReadBatch> reads;
  for (std::size_t at = 0; at < places.size(); ++at) {
    if (const Home& home = *homes[at]; home.is_in_files()) {
      home.add_read(reads.try_emplace(home.contents_.get(), home.contents_, places.size(), false)
                        .first->second,
                    places[at]);
    } else {
      home.fetch(places[at], {}, &meter);
    }
  }
  for (auto& [contents, batch] : reads) {
    batch.run({}, &meter, false);
  }
  for (std::size_t at = 0; at < places.size(); ++at) {
    homes[at]->settle_in(places[at]);
  }
}

}  // namespace tonnage::residency
