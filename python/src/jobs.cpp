// Jobs, beneath tonnage._jobs.
#include "jobs.hpp"

#include <chrono>
#include <tonnage/interop/process.hpp>

#include "arguments.hpp"
#include "bindings.hpp"
#include "callbacks.hpp"
#include "copies.hpp"

namespace tonnage::python {
namespace {

/// An exception that Python's own code has raised comes back as the value, for the caller to keep.
nb::any outcome_of(const JobObject& self) {
  try {
    unlocked([&] { self.result(); });
  } catch (const RaisedInPython& error) {
    if (const nb::object raised = error.take(); raised.is_valid()) {
      return nb::borrow<nb::any>(raised);
    }
    throw;
  }
  return nb::borrow<nb::any>(self.value ? self.value() : nb::none());
}

JobObject start_copies(nb::handle dsts, nb::handle srcs, nb::handle stream,
                       const nb::kwargs& given) {
  const StreamArgument order(stream);
  std::vector<Copy> copies;
  Destinations written;
  const auto [to, from] = both_sides("copy_async", dsts, srcs);
  for (std::size_t index = 0; index < to.size(); ++index) {
    Elements dst = written.add(to[index]);
    Elements src = elements_of(from[index]);
    copies.push_back({lasting_view_of(dst), lasting_view_of(src)});
  }
  std::optional<Job> job;
  written.write([&] { job = unlocked([&] { return copy_async(copies, order.get()); }); });
  job->report_to(to_handler<std::string>(given["on_warning"]));
  return {*job};
}

/// For a save that ran as no job of ours, and whose error nobody got.
void lose_save(nb::handle path, nb::handle cause) {
  const std::string name = to_path(path);
  const std::string text = from_text(cause, "a cause");
  try {
    throw Error(text);
  } catch (const Error&) {
    detail::failed_save(name);  // Dropping it reports it.
  }
}

}  // namespace

void bind_jobs(nb::module_& module) {
  nb::class_<JobObject>(module, "_Job", nb::is_final())
      .def("done", &Job::done)
      .def("cancel", &Job::cancel)
      .def("progress",
           [](const JobObject& self) {
             const auto [done, total] = self.progress();
             return std::pair(done, total);
           })
      .def("wait",
           [](const JobObject& self, double seconds) {
             return unlocked([&] { return self.wait_for(std::chrono::duration<double>(seconds)); });
           })
      .def("result", outcome_of);
  module.def("_copy_async", start_copies, "dsts"_a, "srcs"_a, "stream"_a.none(), "options"_a);
  module.def("_finish_jobs", [] { unlocked(detail::finish_jobs); });
  module.def("_lose_save", lose_save, "path"_a, "cause"_a);
  module.def("_has_lost_a_save", detail::has_lost_a_save);
}

}  // namespace tonnage::python
