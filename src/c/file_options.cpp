#include "c/file_options.hpp"

#include <fmt/format.h>

#include <tonnage/interop/text.hpp>

namespace tonnage::c {
namespace {

template <class Value>
void add_once(std::map<std::string, Value>& entries, const std::string& key, Value value) {
  if (!entries.emplace(key, std::move(value)).second) {
    throw ValueError(fmt::format("{} is given twice", detail::quote(key)));
  }
}

WarningHandler warning_handler(const tn_observer* given) {
  const tn_observer observer = read_options(given, "observer");
  if (observer.on_warning == nullptr) {
    return {};
  }
  return [observer](const std::string& message) {
    observer.on_warning(observer.context, message.c_str());
  };
}

/// The fields that all three kinds of options have.
template <class Options, class Given>
Options with_observer(const Given& given) {
  Options options{.stream = stream_or_none(given.stream)};
  const tn_observer observer = read_options(given.observer, "observer");
  if (observer.progress != nullptr) {
    options.progress = [observer](std::size_t done, std::size_t total) {
      return observer.progress(observer.context, from_size(done), from_size(total)) != 0;
    };
  }
  if (observer.on_overflow != nullptr) {
    options.on_overflow = [observer](const std::string& name) {
      observer.on_overflow(observer.context, name.c_str(), from_size(name.size()));
    };
  }
  return options;
}

std::vector<std::string> to_patterns(const char* const* patterns, std::int64_t count,
                                     const char* what) {
  std::vector<std::string> result;
  for (std::size_t index = 0; index < to_size(count, "a count of patterns"); ++index) {
    result.emplace_back(required(required(patterns, what)[index], "a pattern"));
  }
  return result;
}

template <class Given>
std::optional<std::vector<std::string>> only_of(const Given& given) {
  return given.only != nullptr || given.only_count != 0
             ? std::optional(to_patterns(given.only, given.only_count, "only"))
             : std::nullopt;
}

template <class Options, class Given>
Options with_conversion(const Given& given) {
  auto options = with_observer<Options>(given);
  if (given.dtype != TN_NO_DTYPE) {
    options.dtype = to_dtype(given.dtype);
  }
  options.keep = to_patterns(given.keep, given.keep_count, "keep");
  return options;
}

std::string text_or_empty(const char* text) { return text != nullptr ? text : ""; }

Metadata to_entries(const tn_metadata* entries, std::size_t count, const char* what) {
  Metadata result;
  for (std::size_t index = 0; index < count; ++index) {
    const tn_metadata entry = read(item_at(entries, index, what), what);
    add_once(result, to_text(entry.key, entry.key_length, "key"),
             to_text(entry.value, entry.value_length, "value"));
  }
  return result;
}

Credentials ask_for_credentials(const tn_remote& remote) {
  tn_credentials given{sizeof given, nullptr, nullptr, nullptr};
  if (const int error = remote.credentials(remote.context, &given)) {
    throw SystemError("the credentials callback failed", error);
  }
  return {text_or_empty(given.access_key_id), text_or_empty(given.secret_access_key),
          text_or_empty(given.session_token)};
}

Remote to_remote(const tn_remote* remote) {
  const tn_remote given = read_options(remote, "remote");
  Remote result;
  result.endpoint = text_or_empty(given.endpoint);
  result.region = text_or_empty(given.region);
  if (given.credentials != nullptr) {
    result.credentials = [given] { return ask_for_credentials(given); };
  }
  result.headers =
      to_entries(given.headers, to_size(given.header_count, "header_count"), "headers");
  result.connections =
      size_unless_zero(given.connections, "connections").value_or(result.connections);
  result.retries =
      given.retries == -1 ? 0 : size_unless_zero(given.retries, "retries").value_or(result.retries);
  if (const auto timeout = size_unless_zero(given.timeout_ms, "timeout_ms")) {
    result.timeout = std::chrono::milliseconds(*timeout);
  }
  if (given.max_overread != 0) {
    result.max_overread = given.max_overread;
  }
  return result;
}

Operand to_saved(const tn_array& given) {
  if (given.view != nullptr) {
    const View view = to_view(given.view);
    return given.opaque_dtype != nullptr ? view.as(Encoding::carried(given.opaque_dtype)) : view;
  }
  const std::size_t rank = to_size(given.rank, "rank");
  const Shape shape =
      rank == 0 ? Shape() : Shape(required(given.shape, "shape"), given.shape + rank);
  return given.opaque_dtype != nullptr
             ? Array::from_bytes(of(given.storage), {given.opaque_dtype, shape})
             : Array(of(given.storage), shape);
}

}  // namespace

std::string to_text(const char* text, std::int64_t length, const char* what) {
  required(text, what);
  return length == 0 ? std::string(text) : std::string(text, to_size(length, "a text's length"));
}

OpenOptions to_options(const tn_open_options* options) {
  const tn_open_options given = read_options(options);
  return {text_or_empty(given.variant), warning_handler(given.observer), only_of(given),
          text_or_empty(given.key),     given.dequantize != 0,           given.skip_objects != 0,
          to_remote(given.remote)};
}

LoadOptions to_options(const tn_load_options* options) {
  const tn_load_options given = read_options(options);
  auto result = with_conversion<LoadOptions>(given);
  result.device = to_device(given.device);
  result.on_warning = warning_handler(given.observer);
  result.only = only_of(given);
  result.mmap = given.mmap != 0;
  result.direct_io = given.direct_io != 0;
  return result;
}

ReadOptions to_options(const tn_read_options* options) {
  const tn_read_options given = read_options(options);
  auto result = with_observer<ReadOptions>(given);
  result.direct_io = given.direct_io != 0;
  return result;
}

SaveOptions to_options(const tn_save_options* options) {
  const tn_save_options given = read_options(options);
  if (given.reserved != 0) {
    throw ValueError("options sets a field that only a later version of Tonnage has");
  }
  auto result = with_conversion<SaveOptions>(given);
  result.variant = text_or_empty(given.variant);
  result.budget = size_unless_zero(given.budget, "budget");
  result.quantize = text_or_empty(given.quantize);
  result.force = given.force != 0;
  result.on_warning = warning_handler(given.observer);
  result.shard_bytes = size_unless_zero(given.shard_bytes, "shard_bytes");
  result.metadata =
      to_entries(given.metadata, to_size(given.metadata_count, "metadata_count"), "metadata");
  result.remote = to_remote(given.remote);
  return result;
}

Sink to_sink(const tn_sink* sink) {
  const tn_sink given = read(sink, "sink");
  required(given.write, "the sink's write");
  const std::string name = given.name != nullptr ? given.name : "the sink";
  return {
      name, [given, name](std::span<const std::byte> bytes) {
        if (const int error = given.write(given.context, bytes.data(), from_size(bytes.size()))) {
          throw SystemError(detail::printable(name) + ": can't write", error);
        }
      }};
}

std::vector<ReadRequest> to_requests(const tn_read_request* requests, std::int64_t count) {
  std::vector<ReadRequest> result;
  for (std::size_t index = 0; index < to_size(count, "count"); ++index) {
    const tn_read_request given = read(item_at(requests, index, "requests"), "a request");
    result.push_back(
        {to_text(given.name, given.name_length, "name"), to_operand(given.dst, "dst")});
    if (given.rows != nullptr) {
      result.back().rows = to_operand(given.rows, "rows");
    }
    if (given.sliced != 0) {
      result.back().slice = Slice{to_index(given.axis), to_index(given.begin), to_index(given.end)};
    } else if ((given.axis | given.begin | given.end) != 0) {
      throw ValueError(fmt::format("request {} has a range, so it must set `sliced`", index));
    }
  }
  return result;
}

std::map<std::string, Operand> to_arrays(const tn_array* arrays, std::int64_t count) {
  std::map<std::string, Operand> result;
  for (std::size_t index = 0; index < to_size(count, "count"); ++index) {
    const tn_array given = read(item_at(arrays, index, "arrays"), "an array");
    add_once(result, to_text(given.name, given.name_length, "name"), to_saved(given));
  }
  return result;
}

}  // namespace tonnage::c
