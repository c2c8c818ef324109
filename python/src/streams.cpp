// Stream and Event.
#include <tonnage/interop/exchange.hpp>

#include "arguments.hpp"
#include "bindings.hpp"

namespace tonnage::python {
namespace {

/// The arrays that the finished work held go at once, as a user would expect.
template <class Waitable>
void synchronize(const Waitable& waitable) {
  const Unlocked scope;
  waitable.synchronize();
  detail::release_finished();
}

template <class Make>
auto stream_maker(Make make) {
  return [make](nb::handle device) {
    const Device gpu = to_gpu(device);
    return unlocked([&] { return make(gpu); });
  };
}

void wait(const Stream& self, nb::handle what) {
  if (nb::isinstance<Event>(what)) {
    self.wait(nb::cast<const Event&>(what));
  } else {
    self.wait(StreamArgument(what).get().record());
  }
}

}  // namespace

void bind_streams(nb::module_& module) {
  nb::class_<Event>(module, "Event", nb::is_final(),
                    "A point in a stream's work, made by Stream.record.")
      .def("done", &Event::done, "Whether the work before it has ended.")
      .def("synchronize", synchronize<Event>, "Waits for the work before it.");

  nb::class_<Stream>(module, "Stream", nb::is_final(), nb::is_weak_referenceable(),
                     R"(A new queue of GPU work, which doesn't synchronise with the default stream.

It lives while a storage remembers it, or you hold it.)")
      .def(
          "__init__",
          [](Stream* self, nb::handle device) {
            new (self) Stream(stream_maker([](Device gpu) { return Stream(gpu); })(device));
          },
          "device"_a = nb::none())
      .def_static("legacy", stream_maker(&Stream::legacy), "device"_a = nb::none(),
                  "CUDA's default stream, which is PyTorch's and CuPy's too.")
      .def_static("per_thread", stream_maker(&Stream::per_thread), "device"_a = nb::none(),
                  "The calling thread's own default stream.")
      .def_prop_ro("device", &Stream::device, R"(Such as "cuda:0".)")
      .def_prop_ro(
          "handle", [](const Stream& self) { return from_pointer(self.handle()); },
          "The cudaStream_t, as torch.cuda.ExternalStream takes it.")
      .def("__cuda_stream__",
           [](const Stream& self) { return std::pair(0, from_pointer(self.handle())); })
      .def("record", &Stream::record, "An Event behind the work that is queued so far.")
      .def("wait", wait, "event_or_stream"_a,
           "Makes later work wait for an Event, or for what any stream has queued so far.")
      .def("idle", &Stream::idle, "Whether all the work that is queued has ended.")
      .def("synchronize", synchronize<Stream>, "Waits for the work that is queued.")
      .def(
          "__eq__",
          [](const Stream& self, nb::handle other) {
            return nb::isinstance<Stream>(other) && self == nb::cast<const Stream&>(other);
          },
          nb::arg().none())
      .def("__hash__",
           [](const Stream& self) { return nb::hash(from_pointer(detail::handle_of(self))); })
      .def("__repr__", [](const Stream& self) {
        return nb::str("<tonnage.Stream {:#x} on {}>")
            .format(from_pointer(detail::handle_of(self)), self.device());
      });

  module.def("_kept_stream", [](nb::handle handle, nb::handle owner) {
    void* const pointer = to_pointer(handle);
    const Owner kept = own(owner, true);
    return unlocked([&] { return detail::kept_stream(pointer, Device::cuda(), kept); });
  });
}

}  // namespace tonnage::python
