// Python's bytes and file objects as the library's sources and sinks, beneath tonnage._sources and
// tonnage._sinks.
#include <cstring>

#include "bindings.hpp"
#include "remote.hpp"

namespace tonnage::python {
namespace {

Source source_of_memory(nb::handle memory_view) {
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(memory_view.ptr());
  Source source = Source::of_bytes(
      {static_cast<const std::byte*>(buffer.buf), static_cast<std::size_t>(buffer.len)});
  source.read = [read = source.read, owner = own(memory_view)](
                    std::uint64_t offset, std::span<std::byte> dst) { read(offset, dst); };
  return source;
}

/// The file never sees the library's memory, so it can't keep a view of it.
Source source_of_reader(nb::handle reader, const std::string& name) {
  const Owner owner = own(reader);
  const auto read = [reader, owner, name](std::uint64_t offset, std::span<std::byte> dst) {
    from_any_thread(name, [&] {
      for (std::size_t done = 0; done < dst.size();) {
        const auto part =
            nb::cast<nb::bytes>(reader.attr("read")(offset + done, dst.size() - done));
        std::memcpy(&dst[done], part.data(), part.size());
        done += part.size();
      }
    });
  };
  const auto version = [reader, owner, name] {
    return from_any_thread(name, [&] { return from_text(reader.attr("version")(), "a version"); });
  };
  return {.size = nb::cast<std::uint64_t>(reader.attr("size")), .read = read, .version = version};
}

/// `contents` are the file's bytes, the descriptor of a local file, or a FileReader. The source
/// keeps the Python objects alive.
void make_source(Source* self, nb::handle given_name, nb::handle contents) {
  const std::string name = from_text(given_name, "a file's name");
  Source source;
  if (PyMemoryView_Check(contents.ptr())) {
    source = source_of_memory(contents);
  } else if (nb::isinstance<nb::int_>(contents)) {
    source.descriptor = nb::cast<int>(contents);
  } else {
    source = source_of_reader(contents, name);
  }
  source.name = name;
  new (self) Source(std::move(source));
}

nb::bytes read_range(const Source& file, std::uint64_t offset, std::size_t size) {
  auto bytes =
      checked<nb::bytes>(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  auto* const data = reinterpret_cast<std::byte*>(PyBytes_AS_STRING(bytes.ptr()));
  interruptible([&] { file.read(offset, {data, size}); });
  return bytes;
}

/// `write` gets a copy of the bytes, which it may keep.
void make_sink(Sink* self, nb::handle name, nb::handle write) {
  const auto write_copy = [write, owner = own(write)](std::span<const std::byte> bytes) {
    from_any_thread("a callback", [&] { write(nb::bytes(bytes.data(), bytes.size())); });
  };
  new (self) Sink{from_text(name, "a file's name"), write_copy};
}

}  // namespace

void bind_file_objects(nb::module_& module) {
  nb::class_<Source>(module, "_File", nb::is_final())
      .def("__init__", make_source, "name"_a, "contents"_a)
      .def_prop_ro("name", [](const Source& self) { return self.name; })
      .def_ro("size", &Source::size)
      .def("read", read_range, "offset"_a, "size"_a);
  nb::class_<Sink>(module, "_Sink", nb::is_final()).def("__init__", make_sink, "name"_a, "write"_a);
}

}  // namespace tonnage::python
