#pragma once

/// Marks the names that the shared library exports.
#define TONNAGE_API __attribute__((visibility("default")))
