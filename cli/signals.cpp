#include "signals.hpp"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <tonnage/error.hpp>

namespace tonnage::cli {
namespace {

std::atomic<int> noted = 0;

}  // namespace

void defer_interrupts() {
  struct sigaction action {};
  action.sa_handler = [](int signal) { noted = signal; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction old {};
    // One that is ignored, as under nohup, stays so.
    if (sigaction(signal, nullptr, &old) != 0 ||
        (old.sa_handler != SIG_IGN && sigaction(signal, &action, nullptr) != 0)) {
      throw SystemError("can't handle signals", errno);
    }
  }
}

bool is_interrupted() { return noted != 0; }

void deliver_interrupt() {
  if (is_interrupted()) {
    static_cast<void>(std::raise(noted));  // If it fails, the caller exits anyway.
  }
}

}  // namespace tonnage::cli
