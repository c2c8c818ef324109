// Packed weights, and residencies.
#include "c/bridge.hpp"

using namespace tonnage;
using namespace tonnage::c;

struct tn_residency {  // NOLINT(readability-identifier-naming)
  Residency value;
};

namespace {

std::optional<Operand> rows_or_none(const tn_span* rows) {
  return rows != nullptr ? std::optional(to_operand(rows, "rows")) : std::nullopt;
}

Residency residency_of(const Checkpoint& checkpoint, const tn_residency_options& given) {
  const std::vector<DType> dtypes = checkpoint.loaded_dtypes(
      given.dtype != TN_NO_DTYPE ? std::optional(to_dtype(given.dtype)) : std::nullopt);
  std::vector<Weight> weights;
  for (std::size_t at = 0; at < dtypes.size(); ++at) {
    weights.push_back({checkpoint.tensors()[at].name, checkpoint, dtypes[at]});
  }
  ResidencyOptions options{to_device(given.device), size_unless_zero(given.budget, "budget")};
  if (given.pin_share != 0) {
    options.pin_share = given.pin_share == -1 ? 0 : given.pin_share;
  }
  options.compress = given.compress != -1;
  return Residency(std::move(weights), options);
}

}  // namespace

tn_status tn_packed_get_info(const tn_packed* packed, tn_packed_info* out) {
  return describing(out, [&] {
    const Packed& weight = required(packed, "packed")->value;
    return tn_packed_info{0,
                          weight.shape().data(),
                          from_size(weight.shape().size()),
                          weight.encoding().data(),  // NOLINT(*-stringview-data-usage)
                          from_size(weight.nbytes()),
                          from_dtype(weight.dtype()),
                          from_device(weight.device())};
  });
}

tn_status tn_dequantize_into(const tn_span* dst, const tn_packed* packed, const tn_span* rows,
                             const tn_stream* stream) {
  return guarded([&] {
    dequantize_into(to_operand(dst, "dst"), required(packed, "packed")->value, rows_or_none(rows),
                    stream_or_none(stream));
  });
}

void tn_packed_release(tn_packed* packed) { delete packed; }

tn_status tn_residency_new(const tn_checkpoint* checkpoint, const tn_residency_options* options,
                           tn_residency** out) {
  return making(out, [&] { return residency_of(opened(checkpoint), read_options(options)); });
}

tn_status tn_residency_acquire_weight(tn_residency* residency, int64_t weight,
                                      const tn_stream* stream, tn_storage** out) {
  return making(out, [&] {
    return required(residency, "residency")
        ->value.acquire(to_index(weight), stream_or_none(stream))
        .storage();
  });
}

tn_status tn_residency_release_weight(tn_residency* residency, int64_t weight,
                                      const tn_stream* stream) {
  return guarded([&] {
    required(residency, "residency")->value.release(to_index(weight), stream_or_none(stream));
  });
}

tn_status tn_residency_read(tn_residency* residency, int64_t weight, const tn_span* dst,
                            const tn_span* rows, const tn_stream* stream) {
  return guarded([&] {
    required(residency, "residency")
        ->value.read(to_index(weight), to_operand(dst, "dst"), rows_or_none(rows),
                     stream_or_none(stream));
  });
}

tn_status tn_residency_get_usage(const tn_residency* residency, tn_residency_usage* out) {
  return describing(out, [&] {
    const ResidencyUsage usage = required(residency, "residency")->value.usage();
    return tn_residency_usage{0, from_size(usage.resident_bytes), from_size(usage.peak_bytes),
                              from_size(usage.fetched_bytes), from_size(usage.pinned_bytes)};
  });
}

void tn_residency_release(tn_residency* residency) { delete residency; }
