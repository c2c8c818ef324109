# Everything but the definition of backend(), which the tests replace with a simulated device.
add_library(
  tonnage_common OBJECT
  core/boxes.cpp
  core/device.cpp
  core/dtype.cpp
  core/elements.cpp
  core/fence.cpp
  core/footprint.cpp
  core/joined.cpp
  core/layout.cpp
  core/lent_stream.cpp
  core/move.cpp
  core/overlap.cpp
  core/scalar.cpp
  core/shapes.cpp
  core/sizes.cpp
  core/span.cpp
  core/stream.cpp
  core/sure_allocator.cpp
  core/text.cpp
  core/tiles.cpp
  core/urls.cpp
  encodings/encoding.cpp
  encodings/packing.cpp
  encodings/quantised.cpp
  os/affinity.cpp
  os/cgroup.cpp
  os/file.cpp
  os/folder.cpp
  os/folder_lock.cpp
  os/kernel_text.cpp
  os/malloc_pages.cpp
  os/mapping.cpp
  os/page_cache.cpp
  os/pages.cpp
  os/paths.cpp
  os/permissions.cpp
  os/pinnable_pages.cpp
  os/spill_file.cpp
  os/waiting.cpp
  os/workers.cpp
  io/callers_source.cpp
  io/checksum.cpp
  io/inflate.cpp
  io/local_sink.cpp
  io/local_source.cpp
  io/local_store.cpp
  io/sink.cpp
  io/source.cpp
  io/store.cpp
  io/remote/bucket_client.cpp
  io/remote/bucket_store.cpp
  io/remote/bucket_writer.cpp
  io/remote/client.cpp
  io/remote/curl.cpp
  io/remote/exchange.cpp
  io/remote/fetcher.cpp
  io/remote/hub_store.cpp
  io/remote/object.cpp
  io/remote/remote_store.cpp
  io/remote/web_store.cpp
  cpu/convert.cpp
  cpu/decode.cpp
  cpu/kernels.cpp
  cpu/lossless.cpp
  cpu/permute.cpp
  cpu/quantise.cpp
  cuda/permute_plan.cpp
  memory/block.cpp
  memory/cuda_allocators.cpp
  memory/defaults.cpp
  memory/deferred.cpp
  memory/free_ranges.cpp
  memory/graph_pool.cpp
  memory/guard.cpp
  memory/host_budget.cpp
  memory/limit.cpp
  memory/mapped_pages.cpp
  memory/memory_resource.cpp
  memory/page_sources.cpp
  memory/pages.cpp
  memory/pinning.cpp
  memory/pool.cpp
  memory/pool_list.cpp
  memory/pool_reclaim.cpp
  memory/recorder.cpp
  memory/segments.cpp
  memory/shared.cpp
  memory/shelves.cpp
  memory/sleep.cpp
  memory/statistics.cpp
  memory/wrapper.cpp
  transfer/announce.cpp
  transfer/batch.cpp
  transfer/bounce.cpp
  transfer/chunks.cpp
  transfer/congestion.cpp
  transfer/crc_tiles.cpp
  transfer/decode.cpp
  transfer/decode_plan.cpp
  transfer/enqueue.cpp
  transfer/file_upload.cpp
  transfer/host.cpp
  transfer/interleaved.cpp
  transfer/job.cpp
  transfer/order.cpp
  transfer/pipeline.cpp
  transfer/plan.cpp
  transfer/quantise.cpp
  transfer/read.cpp
  transfer/run.cpp
  transfer/staging.cpp
  transfer/window_plan.cpp
  transfer/write.cpp
  transfer/write_in_order.cpp
  storage/array.cpp
  storage/body.cpp
  storage/change.cpp
  storage/compress.cpp
  storage/copy.cpp
  storage/decompress.cpp
  storage/dequantize.cpp
  storage/exchange.cpp
  storage/foreign.cpp
  storage/operands.cpp
  storage/region.cpp
  storage/resize.cpp
  storage/sharing.cpp
  storage/stacks.cpp
  storage/storage.cpp
  storage/tenant.cpp
  storage/view.cpp
  formats/common.cpp
  formats/cursor.cpp
  formats/distributed.cpp
  formats/distributed_index.cpp
  formats/fp8_config.cpp
  formats/gguf.cpp
  formats/json.cpp
  formats/leftovers.cpp
  formats/model_config.cpp
  formats/npy.cpp
  formats/npy_header.cpp
  formats/npz.cpp
  formats/pickle.cpp
  formats/pytorch.cpp
  formats/pytorch_tensors.cpp
  formats/quantization_config.cpp
  formats/quantised_weights.cpp
  formats/safetensors.cpp
  formats/safetensors_header.cpp
  formats/scaled_weights.cpp
  formats/scheme.cpp
  formats/shard_index.cpp
  formats/table.cpp
  formats/weight_parts.cpp
  formats/zip.cpp
  formats/zip_layout.cpp
  checkpoint/architectures.cpp
  checkpoint/archive_file.cpp
  checkpoint/checkpoint.cpp
  checkpoint/contents.cpp
  checkpoint/conversion.cpp
  checkpoint/decoded.cpp
  checkpoint/destination.cpp
  checkpoint/distributed_save.cpp
  checkpoint/distributed.cpp
  checkpoint/driver.cpp
  checkpoint/file_plan.cpp
  checkpoint/left_out.cpp
  checkpoint/load.cpp
  checkpoint/loader.cpp
  checkpoint/locate.cpp
  checkpoint/losses.cpp
  checkpoint/mapped.cpp
  checkpoint/model_folder.cpp
  checkpoint/module_patterns.cpp
  checkpoint/names.cpp
  checkpoint/open.cpp
  checkpoint/open_sources.cpp
  checkpoint/packed.cpp
  checkpoint/patterns.cpp
  checkpoint/pipeline.cpp
  checkpoint/pipeline_saving.cpp
  checkpoint/quantisation.cpp
  checkpoint/read.cpp
  checkpoint/read_ahead.cpp
  checkpoint/rearranged.cpp
  checkpoint/replacement.cpp
  checkpoint/save.cpp
  checkpoint/saving.cpp
  checkpoint/shared_load.cpp
  checkpoint/side_files.cpp
  checkpoint/snapshot.cpp
  checkpoint/storages.cpp
  checkpoint/target.cpp
  residency/checksums.cpp
  residency/copies.cpp
  residency/expert_cache.cpp
  residency/homes.cpp
  residency/lanes.cpp
  residency/order.cpp
  residency/planner.cpp
  residency/residency.cpp
  residency/residents.cpp
  residency/schedule.cpp
  residency/settle.cpp
  residency/state.cpp
  c/allocators.cpp
  c/bridge.cpp
  c/checkpoint.cpp
  c/copy.cpp
  c/core.cpp
  c/file_options.cpp
  c/job.cpp
  c/residency.cpp
  c/storage.cpp)
set_source_files_properties(c/core.cpp PROPERTIES COMPILE_DEFINITIONS TONNAGE_VERSION="${PROJECT_VERSION}")
# Highway includes these files once for each SIMD target.
set_source_files_properties(cpu/decode.cpp cpu/kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A decoded number must have the bits that separate roundings give.
set_source_files_properties(cpu/decode.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_include_directories(tonnage_common PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
# Only libcurl's headers: the library loads it at the first URL.
target_include_directories(tonnage_common SYSTEM PUBLIC ${CURL_INCLUDE_DIRS})
# With -Bsymbolic-functions below, the library calls its exported functions directly.
target_compile_options(tonnage_common PRIVATE -fno-semantic-interposition)
target_link_libraries(
  tonnage_common
  PUBLIC fmt::fmt hwy::hwy ZLIB::ZLIB tonnage_deflate pugixml::pugixml Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE nlohmann_json::nlohmann_json)

add_library(tonnage_backend OBJECT)
target_link_libraries(tonnage_backend PUBLIC tonnage_common)
if(TONNAGE_HAS_CUDA)
  set(kernels cuda/convert.cu cuda/crc.cu cuda/decode.cu cuda/fill.cu cuda/lossless.cu cuda/permute.cu
              cuda/probe.cu cuda/upload.cu)
  # From 3.31 on, CMake would batch these too, and their file-local names collide.
  set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(tonnage_backend PRIVATE cuda/backend.cpp cuda/capture.cpp cuda/driver.cpp cuda/nvtx.cpp
                                         cuda/pages.cpp ${kernels})
  target_link_libraries(tonnage_backend PUBLIC CUDA::cudart_static)
else()
  target_sources(tonnage_backend PRIVATE cuda/absent.cpp)
endif()

# For the command and the tests, which also reach names that aren't exported.
add_library(tonnage_internal STATIC)
target_link_libraries(tonnage_internal PUBLIC tonnage_common tonnage_backend)

# The minor version is in the soname, because the C++ option structs may grow with it.
function(tonnage_add_shared_library target name)
  add_library(${target} SHARED)
  add_library(tonnage::${name} ALIAS ${target})
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/${name}.map)
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports})
  set_target_properties(
    ${target} PROPERTIES EXPORT_NAME ${name} VERSION ${PROJECT_VERSION}
                         SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINK_DEPENDS ${exports})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
endfunction()

tonnage_add_shared_library(tonnage tonnage)
# A project in C alone has no C++ compiler to ask.
target_compile_features(tonnage INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
target_link_libraries(tonnage PRIVATE tonnage_common tonnage_backend)
# Worker threads never end, so their code must never be unloaded.
target_link_options(tonnage PRIVATE LINKER:-z,nodelete LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions)

# THC uses only what the library exports.
add_library(tonnage_thc_objects OBJECT thc/calls.cpp thc/errors.cpp thc/family.cpp thc/state.cpp)
target_include_directories(
  tonnage_thc_objects PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})

tonnage_add_shared_library(tonnage_thc thc)
target_include_directories(tonnage_thc PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/THC>)
target_link_libraries(tonnage_thc PRIVATE tonnage_thc_objects tonnage INTERFACE $<LINK_ONLY:tonnage>)
