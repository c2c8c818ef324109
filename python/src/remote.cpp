#include "remote.hpp"

#include <algorithm>
#include <tonnage/interop/urls.hpp>

#include "bindings.hpp"
#include "file_options.hpp"

namespace tonnage::python {
namespace {

std::function<Credentials()> credentials_of(nb::handle function) {
  const nb::object ask =
      helper("functools", "partial")(helper("tonnage._remote", "credentials_from"), function);
  return [ask = nb::handle(ask), owner = own(ask)] {
    return from_any_thread("the credentials function", [&] {
      const nb::object given = ask();
      return Credentials{from_text(given[0], "a key"), from_text(given[1], "a secret"),
                         from_text(given[2], "a token")};
    });
  };
}

double to_number(nb::handle given, const std::string& what) {
  double number = 0;
  if (!nb::try_cast(given, number)) {
    throw TypeError(what + " must be a number, not " + type_of(given));
  }
  return number;
}

std::chrono::milliseconds to_timeout(nb::handle given) {
  constexpr double longest = 1e6;  // It stands for infinity, and overflows no clock.
  const double seconds = to_number(given, "timeout");
  if (!(seconds > 0)) {
    throw ValueError("timeout must be more than 0 seconds");
  }
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(std::min(seconds, longest)));
}

}  // namespace

Remote to_remote(nb::handle path, nb::handle given) {
  Remote remote;
  if (nb::isinstance<Source>(path) || nb::isinstance<Sink>(path)) {
    return remote;
  }
  const auto file = to_path(path);
  if (given.is_none() && !detail::is_url(file)) {
    return remote;
  }
  const nb::object settled = helper("tonnage._remote", "settled")(to_text(file.native()), given);
  const auto if_set = [&](const char* name, const auto& take) {
    if (const nb::object value = settled.attr(name); !value.is_none()) {
      take(value);
    }
  };
  remote.endpoint = optional_text(settled.attr("endpoint"), "endpoint");
  remote.region = optional_text(settled.attr("region"), "region");
  if (const nb::object function = settled.attr("credentials"); PyCallable_Check(function.ptr())) {
    remote.credentials = credentials_of(function);
  }
  if_set("headers", [&](nb::handle headers) {
    for (const auto [name, value] : nb::cast<nb::dict>(headers)) {
      remote.headers[from_text(name, "a header's name")] = from_text(value, "a header's value");
    }
  });
  if_set("connections", [&](nb::handle x) { remote.connections = to_size(x, "connections"); });
  if_set("retries", [&](nb::handle x) { remote.retries = to_size(x, "retries"); });
  if_set("timeout", [&](nb::handle x) { remote.timeout = to_timeout(x); });
  if_set("max_overread", [&](nb::handle x) { remote.max_overread = to_number(x, "max_overread"); });
  return remote;
}

void check_signals() {
  const Locked scope;
  checked(PyErr_CheckSignals());
}

void bind_remote(nb::module_& module) {
  module.def("_is_url", [](nb::handle path) { return detail::is_url(to_path(path)); });
  module.def("_shown", [](nb::handle path) { return detail::shown(to_path(path)); });
  module.def("_open_file", at_path<detail::open_file>, "url"_a, "remote"_a.none());
  module.def("_list_folder", at_path<detail::list_folder>, "url"_a, "remote"_a.none());
}

}  // namespace tonnage::python
