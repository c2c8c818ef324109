#include <fmt/format.h>

#include <tonnage/array.hpp>
#include <tonnage/interop/dtype_traits.hpp>

#include "core/profiled.hpp"
#include "encodings/quantised.hpp"
#include "storage/operands.hpp"
#include "transfer/run.hpp"

namespace tonnage {

Array dequantize(const Array& array, Device device, DType dtype, const Stream& stream) {
  const Encoding& encoding = array.encoding();
  if (!encoding.codec) {
    throw TypeError(encoding.has_scales
                        ? fmt::format("Tonnage carries {}, but can't decode it", encoding.name)
                        : fmt::format("an array of {} holds no scales; to decode such a weight, "
                                      "load it with dequantize",
                                      encoding.name));
  }
  if (!detail::is_real_float(dtype)) {
    throw TypeError(fmt::format("dequantize gives a float dtype, and {} is not one", name(dtype)));
  }
  device = detail::resolve(device);
  if (array.device().is_cuda() && array.device() != device) {  // The stored bytes are the fewer.
    const Array moved = array.to(device, stream);
    transfer::wait_for(stream);
    return dequantize(moved, device, dtype,
                      stream && stream.device() == device ? stream : Stream());
  }
  if (array.device().is_cuda() && !detail::gpu_decodes_to(dtype)) {
    return dequantize(array, device, DType::float32, stream).to(dtype, stream);
  }
  const Shape shape = array.shape_of_numbers();
  const Array result(shape, dtype, device, stream);
  detail::Operands operands(stream);
  const detail::Side blocks = operands.elements_of(&array).side;
  const detail::Quantised weight = detail::weight_of_blocks(encoding, shape, blocks);
  transfer::Batch batch;
  batch.add(operands.elements_of(&result), {side_of(weight, dtype, blocks.device),
                                            Encoding::of(dtype), Layout::row_major(shape), false});
  const detail::Profiled scope("dequantize", array.nbytes());
  transfer::run(transfer::plan_here(std::move(batch), stream), {{stream}});
  return result;
}

}  // namespace tonnage
