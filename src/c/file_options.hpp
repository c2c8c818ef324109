// The options, requests and arrays of the calls on files, from C to C++.
#pragma once

#include "c/bridge.hpp"

namespace tonnage::c {

std::string to_text(const char* text, std::int64_t length, const char* what);

OpenOptions to_options(const tn_open_options* options);
LoadOptions to_options(const tn_load_options* options);
ReadOptions to_options(const tn_read_options* options);
SaveOptions to_options(const tn_save_options* options);

Sink to_sink(const tn_sink* sink);
std::vector<ReadRequest> to_requests(const tn_read_request* requests, std::int64_t count);
std::map<std::string, Operand> to_arrays(const tn_array* arrays, std::int64_t count);

}  // namespace tonnage::c
