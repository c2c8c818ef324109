#include "file_objects.hpp"

#include <cstring>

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

}  // namespace

Source to_source(nb::handle given) {
  const std::string name = from_text(given.attr("name"), "a file's name");
  const nb::object contents = given.attr("contents");
  Source source;
  if (PyMemoryView_Check(contents.ptr())) {
    source = source_of_memory(contents);
  } else if (nb::isinstance<nb::int_>(contents)) {
    source.descriptor = nb::cast<int>(contents);
  } else {
    source = source_of_reader(contents, name);
  }
  source.name = name;
  return source;
}

}  // namespace tonnage::python
