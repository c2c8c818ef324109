// What a front needs and users don't: Tonnage's own C interface, Python package and command use
// these names beside the public ones. They are unstable, and may change in any release.
#pragma once

#include <tonnage/interop/archives.hpp>
#include <tonnage/interop/c_handles.hpp>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/conversion_losses.hpp>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/exchange.hpp>
#include <tonnage/interop/lent_stream.hpp>
#include <tonnage/interop/malloc_pages.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/saves.hpp>
#include <tonnage/interop/sharing.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/tenant.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/tools.hpp>
#include <tonnage/interop/urls.hpp>
#include <tonnage/interop/wait_hook.hpp>
