#include "c/bridge.hpp"

using namespace tonnage;
using namespace tonnage::c;

tn_status tn_copy(const tn_span* dst, const tn_span* src, const tn_stream* stream) {
  return guarded([&] {
    std::visit([&](const auto& to, const auto& from) { copy(to, from, stream_or_none(stream)); },
               to_operand(dst, "dst"), to_operand(src, "src"));
  });
}

tn_status tn_copy_many(const tn_span* dsts, const tn_span* srcs, int64_t count,
                       const tn_stream* stream) {
  return guarded([&] {
    std::vector<Copy> copies;
    if (to_size(count, "count") > copies.max_size()) {
      throw ValueError("count is " + std::to_string(count) + ", more spans than memory can hold");
    }
    copies.reserve(count);
    for (std::size_t index = 0; index < to_size(count, "count"); ++index) {
      copies.push_back({to_operand(item_at(dsts, index, "dsts"), "dsts"),
                        to_operand(item_at(srcs, index, "srcs"), "srcs")});
    }
    copy_many(copies, stream_or_none(stream));
  });
}

tn_status tn_fill(const tn_span* dst, tn_dtype dtype, const void* value, const tn_stream* stream) {
  return guarded([&] {
    const Operand target = to_operand(dst, "dst");
    if (const auto* const storage = std::get_if<Storage>(&target)) {
      storage->fill(to_scalar(dtype, value), stream_or_none(stream));
    } else {
      fill(std::get<Span>(target), to_scalar(dtype, value), stream_or_none(stream));
    }
  });
}
