#include "progress_bar.hpp"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <tonnage/interop/text.hpp>

#include "signals.hpp"

namespace tonnage::cli {
namespace {

std::size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col != 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar() : on_terminal_(isatty(STDERR_FILENO) == 1) {}

// A terminal that can't be written to is no reason to stop the work.
ProgressBar::~ProgressBar() {
  if (drawn_ != 0) {
    std::fprintf(stderr, "\r%*s\r", drawn_, "");
  }
}

bool ProgressBar::operator()(std::size_t done, std::size_t total) {
  const double seconds = clock_.seconds();
  if (!on_terminal_ || total == 0 || (seconds < next_second_ && done < total)) {
    return !is_interrupted();
  }
  next_second_ = seconds + 0.1;
  constexpr std::size_t width = 30;
  const std::size_t percent = 100 * done / total;
  std::string line =
      fmt::format("{:3}% [{:{}}] {} of {}", percent, std::string(percent * width / 100, '#'), width,
                  detail::format_bytes(done), detail::format_bytes(total));
  line.resize(std::min(std::max<std::size_t>(line.size(), drawn_), terminal_columns() - 1), ' ');
  drawn_ = static_cast<int>(line.size());
  std::fprintf(stderr, "\r%s", line.c_str());
  return !is_interrupted();
}

}  // namespace tonnage::cli
