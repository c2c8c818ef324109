// How the benchmark programs report to bench.py.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bench/measure.hpp"

namespace tonnage::cli {

/// One line of JSON. rows.py finds a figure by `work` and `by`.
void print_figure(std::string_view work, std::string_view by, Spread spread,
                  std::string_view unit = "GB/s");

/// The link, for the figure of ours that is measured next.
void print_link(std::string_view work, const Link& link);

using Arguments = std::vector<std::string>;

/// All of a program's `main`. `usage` has one word for each argument.
int run_benchmark(int argc, char** argv, std::string_view usage, void (*run)(const Arguments&));

std::size_t floats_in(const std::string& mib);

/// Random float32 values that take as many MiB as the argument says.
Storage weights_of(const std::string& mib);

}  // namespace tonnage::cli
