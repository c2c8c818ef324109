#include <fmt/format.h>

#include <tonnage/interop/text.hpp>

#include "c/file_options.hpp"

using namespace tonnage;
using namespace tonnage::c;

struct tn_items {  // NOLINT(readability-identifier-naming)
  Checkpoint checkpoint;
  Items value;
};

namespace {

template <class Entry>
const Entry& entry_at(const std::vector<Entry>& entries, int64_t index) {
  if (to_index(index) >= entries.size()) {
    throw IndexError(fmt::format("index {} is out of range for {} entries", index, entries.size()));
  }
  return entries[to_index(index)];
}

/// The result points into `tensor`.
tn_tensor_info describe(const TensorInfo& tensor) {
  const bool is_plain = tensor.encoding().is_plain;
  return tn_tensor_info{0,
                        tensor.name.c_str(),
                        from_size(tensor.name.size()),
                        tensor.shape.data(),
                        static_cast<int32_t>(tensor.shape.size()),
                        from_dtype(tensor.dtype),
                        from_size(tensor.nbytes),
                        is_plain ? nullptr : tensor.encoding().name.data(),
                        is_plain ? nullptr : tensor.shape_of_numbers().data(),
                        is_plain ? 0 : from_size(tensor.shape_of_numbers().size())};
}

using Storages = std::vector<std::optional<Storage>>;

Storages storages_in_order(const Checkpoint& checkpoint,
                           const std::map<std::string, Array>& arrays) {
  Storages storages;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    const auto found = arrays.find(tensor.name);
    storages.push_back(found != arrays.end() ? std::optional(found->second.storage())
                                             : std::nullopt);
  }
  return storages;
}

int64_t index_of(const Checkpoint& checkpoint, const std::string& name) {
  return &checkpoint.tensor(name) - checkpoint.tensors().data();
}

template <class Handle>
void check_room(Handle** out, int64_t count, std::size_t tensors) {
  if (to_size(count, "count") != tensors) {
    throw ValueError(fmt::format("count is {}, but the checkpoint has {} tensors", count, tensors));
  }
  if (count != 0) {
    required(out, "out");
  }
}

Source to_source(const tn_source& given) {
  if ((given.data == nullptr) == (given.read == nullptr)) {
    throw ValueError("a source has either data or a function that reads");
  }
  const std::size_t size = to_size(given.size, "a source's size");
  Source source = given.data != nullptr
                      ? Source::of_bytes({static_cast<const std::byte*>(given.data), size})
                      : Source{.size = size, .is_thread_safe = given.is_thread_safe != 0};
  source.name = given.name != nullptr ? given.name : source.name;
  if (given.read != nullptr) {
    source.read = [given, name = detail::printable(source.name)](std::uint64_t offset,
                                                                 std::span<std::byte> dst) {
      if (const int error =
              given.read(given.context, from_size(offset), dst.data(), from_size(dst.size()))) {
        throw SystemError(fmt::format("{}: can't read at byte {}", name, offset), error);
      }
    };
  }
  return source;
}

/// Writes all of the handles, or none.
void hand_out(const Storages& storages, tn_storage** out) {
  std::vector<std::unique_ptr<tn_storage>> handles;
  for (const std::optional<Storage>& storage : storages) {
    handles.push_back(storage ? std::make_unique<tn_storage>(tn_storage{*storage}) : nullptr);
  }
  std::transform(handles.begin(), handles.end(), out,
                 [](auto& handle) { return handle.release(); });
}

}  // namespace

tn_status tn_checkpoint_open(const char* path, tn_checkpoint** out) {
  return tn_checkpoint_open_with(path, nullptr, out);
}

tn_status tn_checkpoint_open_with(const char* path, const tn_open_options* options,
                                  tn_checkpoint** out) {
  return making(out, [&] { return Checkpoint(required(path, "path"), to_options(options)); });
}

tn_status tn_checkpoint_open_source(const tn_source* source, const tn_open_options* options,
                                    tn_checkpoint** out) {
  return making(
      out, [&] { return Checkpoint(to_source(c::read(source, "source")), to_options(options)); });
}

tn_status tn_checkpoint_get_info(const tn_checkpoint* checkpoint, tn_checkpoint_info* out) {
  return describing(out, [&] {
    return tn_checkpoint_info{0, from_size(opened(checkpoint).tensors().size()),
                              from_size(checkpoint->metadata.size())};
  });
}

tn_status tn_checkpoint_tensor(const tn_checkpoint* checkpoint, int64_t index,
                               tn_tensor_info* out) {
  return describing(out, [&] { return describe(entry_at(opened(checkpoint).tensors(), index)); });
}

tn_status tn_checkpoint_metadata(const tn_checkpoint* checkpoint, int64_t index, tn_metadata* out) {
  return describing(out, [&] {
    const auto& [key, value] = entry_at(required(checkpoint, "checkpoint")->metadata, index);
    return tn_metadata{0, key.c_str(), from_size(key.size()), value.c_str(),
                       from_size(value.size())};
  });
}

tn_status tn_checkpoint_metadata_type(const tn_checkpoint* checkpoint, int64_t index,
                                      const char** out) {
  return giving(out, [&] {
    const std::string& key = entry_at(required(checkpoint, "checkpoint")->metadata, index).first;
    return checkpoint->types.contains(key) ? checkpoint->types.at(key).c_str() : "string";
  });
}

tn_status tn_checkpoint_load(const tn_checkpoint* checkpoint, const tn_load_options* options,
                             tn_storage** out, int64_t count) {
  return guarded([&] {
    check_room(out, count, opened(checkpoint).tensors().size());
    hand_out(storages_in_order(checkpoint->value, checkpoint->value.load(to_options(options))),
             out);
  });
}

tn_status tn_checkpoint_load_packed(const tn_checkpoint* checkpoint, const tn_load_options* options,
                                    tn_storage** storages, tn_packed** packed, int64_t count) {
  return guarded([&] {
    const std::vector<TensorInfo>& tensors = opened(checkpoint).tensors();
    check_room(storages, count, tensors.size());
    check_room(packed, count, tensors.size());
    const Checkpoint decoded = checkpoint->value.dequantized();
    if (!std::ranges::equal(tensors, decoded.tensors(), {}, &TensorInfo::name, &TensorInfo::name)) {
      throw ValueError("this checkpoint lists the parts of its weights; open it with dequantize");
    }
    Storages plain(tensors.size());
    std::vector<std::unique_ptr<tn_packed>> handles(tensors.size());
    for (const auto& [name, loaded] : decoded.load_packed(to_options(options))) {
      if (const Packed* const weight = std::get_if<Packed>(&loaded)) {
        handles[index_of(decoded, name)] = std::make_unique<tn_packed>(tn_packed{*weight});
      } else {
        plain[index_of(decoded, name)] = std::get<Array>(loaded).storage();
      }
    }
    hand_out(plain, storages);
    std::ranges::transform(handles, packed, [](auto& handle) { return handle.release(); });
  });
}

tn_status tn_checkpoint_load_async(const tn_checkpoint* checkpoint, const tn_load_options* options,
                                   tn_job** out) {
  return making(out, [&] {
    const LoadJob job = opened(checkpoint).load_async(to_options(options));
    return tn_job{
        job, [job, source = checkpoint->value] { return storages_in_order(source, job.result()); }};
  });
}

tn_status tn_checkpoint_load_into(const tn_checkpoint* checkpoint, const tn_load_options* options,
                                  void* (*allocate)(void* context, const tn_tensor_info* tensor),
                                  void* context) {
  return guarded([&] {
    required(allocate, "allocate");
    const LoadOptions given = to_options(options);
    const auto allocate_span = [&](const TensorInfo& tensor) {
      tn_tensor_info info = describe(tensor);
      info.struct_size = sizeof info;
      void* const data = allocate(context, &info);
      if (data == nullptr && tensor.nbytes != 0) {
        throw OutOfMemoryError(fmt::format("allocate gave no memory for the {} of tensor {}",
                                           detail::format_bytes(tensor.nbytes),
                                           detail::quote(tensor.name)));
      }
      return Span(data, tensor.nbytes / element_size(tensor.dtype), tensor.dtype, given.device);
    };
    opened(checkpoint).load_into(allocate_span, given);
  });
}

tn_status tn_job_storages(const tn_job* job, tn_storage** out, int64_t count) {
  return guarded([&] {
    if (!required(job, "job")->storages) {
      throw TypeError("this job is not a load, so it has no storages");
    }
    const Storages storages = job->storages();
    check_room(out, count, storages.size());
    hand_out(storages, out);
  });
}

tn_status tn_checkpoint_items(const tn_checkpoint* checkpoint, const tn_load_options* options,
                              tn_items** out) {
  return giving(out, [&] {
    // NOLINTNEXTLINE(*-exception-at-new): `giving` catches it.
    return new tn_items{opened(checkpoint), opened(checkpoint).items(to_options(options))};
  });
}

tn_status tn_items_next(tn_items* items, int64_t* index, tn_storage** out) {
  return guarded([&] {
    required(index, "index");
    required(out, "out");
    const std::optional<Item> item = required(items, "items")->value.next();
    hand_out({item ? std::optional(item->second.storage()) : std::nullopt}, out);
    *index = item ? index_of(items->checkpoint, item->first) : -1;
  });
}

void tn_items_release(tn_items* items) { delete items; }

tn_status tn_checkpoint_find(const tn_checkpoint* checkpoint, const char* name, int64_t name_length,
                             int64_t* out) {
  return giving(out,
                [&] { return index_of(opened(checkpoint), to_text(name, name_length, "name")); });
}

tn_status tn_checkpoint_read(const tn_checkpoint* checkpoint, const tn_read_request* requests,
                             int64_t count, const tn_read_options* options) {
  return guarded(
      [&] { opened(checkpoint).read(to_requests(requests, count), to_options(options)); });
}

tn_status tn_checkpoint_read_async(const tn_checkpoint* checkpoint, const tn_read_request* requests,
                                   int64_t count, const tn_read_options* options,
                                   void (*on_read)(void* context, int64_t request), void* context,
                                   tn_job** out) {
  return making(out, [&] {
    ReadOptions given = to_options(options);
    if (on_read != nullptr) {
      given.on_read = [=](std::size_t request) { on_read(context, from_size(request)); };
    }
    return opened(checkpoint).read_async(to_requests(requests, count), given);
  });
}

tn_status tn_checkpoint_save(const tn_checkpoint* checkpoint, const char* path,
                             const tn_save_options* options) {
  return guarded([&] { opened(checkpoint).save(required(path, "path"), to_options(options)); });
}

tn_status tn_checkpoint_save_to_sink(const tn_checkpoint* checkpoint, const tn_sink* sink,
                                     const tn_save_options* options) {
  return guarded([&] { opened(checkpoint).save(to_sink(sink), to_options(options)); });
}

void tn_checkpoint_release(tn_checkpoint* checkpoint) { delete checkpoint; }

tn_status tn_dequantize(const tn_storage* blocks, const char* encoding, tn_device device,
                        tn_dtype dtype, const tn_stream* stream, tn_storage** out) {
  return making(out, [&] {
    const Encoding& stored_as = Encoding::carried(required(encoding, "encoding"));
    const Array array(of(blocks), stored_as.shape_of_numbers({of(blocks).nbytes()}), stored_as);
    return dequantize(array, to_device(device),
                      dtype == TN_NO_DTYPE ? DType::float32 : to_dtype(dtype),
                      stream_or_none(stream))
        .storage();
  });
}

tn_status tn_save(const char* path, const tn_array* arrays, int64_t count,
                  const tn_save_options* options) {
  return guarded(
      [&] { save(required(path, "path"), to_arrays(arrays, count), to_options(options)); });
}

tn_status tn_save_to_sink(const tn_sink* sink, const tn_array* arrays, int64_t count,
                          const tn_save_options* options) {
  return guarded([&] { save(to_sink(sink), to_arrays(arrays, count), to_options(options)); });
}

tn_status tn_save_async(const char* path, const tn_array* arrays, int64_t count,
                        const tn_save_options* options, tn_job** out) {
  return making(out, [&] {
    return Job(save_async(required(path, "path"), to_arrays(arrays, count), to_options(options)));
  });
}
