// The C fronts make handles and arrays of their own around the library's calls.
#include <THC/THC.h>
#include <tonnage/tonnage.h>

#include <array>

#include "faults/sweep.hpp"
#include "support/weights.hpp"

namespace tonnage::test {
namespace {

/// Throws without taking memory.
struct LastError : std::exception {
  const char* what() const noexcept override { return tn_last_error(); }
};

void require(tn_status status) {
  if (status != TN_OK) {
    throw LastError();
  }
}

TEST_F(Faults, CallsFromC) {
  const TemporaryFolder folder;
  const std::string path = folder.write(
      "model", safetensors_of({{"a", "U8", {1}, Bytes(1)}, {"b", "U8", {1}, Bytes(1)}}));
  sweep([&](const Trial& faulty) {
    const TemporaryFolder output("/dev/shm");
    const std::string other = output.path() / "other.safetensors";
    tn_stream* stream = nullptr;
    tn_allocator* pool = nullptr;
    tn_checkpoint* checkpoint = nullptr;
    std::array<tn_storage*, 4> storages{};
    std::array<char, 2> own{};
    tn_span dst{};
    dst.struct_size = sizeof dst;
    dst.data = own.data();
    dst.size = 1;
    dst.dtype = TN_UINT8;
    const tn_read_request request{sizeof request, "b", 0, &dst, 0, 0, 0, 0, nullptr};
    tn_job* job = nullptr;
    faulty([&] {
      require(tn_stream_new(TN_CUDA, &stream));
      require(tn_allocator_new_pool(TN_CUDA, nullptr, &pool));
      require(tn_checkpoint_open(path.c_str(), &checkpoint));
      require(tn_checkpoint_load(checkpoint, nullptr, storages.data(), 2));
      require(tn_checkpoint_load_into(
          checkpoint, nullptr,
          [](void* both, const tn_tensor_info* tensor) -> void* {
            return static_cast<char*>(both) + (tensor->name[0] - 'a');
          },
          own.data()));
      require(tn_checkpoint_read_async(checkpoint, &request, 1, nullptr, nullptr, nullptr, &job));
      require(tn_job_result(job));
      require(tn_storage_new_with_allocator(1, TN_FLOAT32, pool, stream, &storages[2]));
      require(tn_storage_copy(storages[2], storages[0], stream));
      require(tn_storage_to(storages[2], TN_CPU, TN_INT8, stream, &storages[3]));
      const tn_array array{sizeof array, "a", 1, storages[3], nullptr, 0, nullptr, nullptr};
      require(tn_save(other.c_str(), &array, 1, nullptr));
    });
    EXPECT_EQ(storages[0] == nullptr, storages[1] == nullptr);
    faulty([&] {
      for (tn_storage* const storage : storages) {
        tn_storage_release(storage);
      }
      tn_job_release(job);
      tn_checkpoint_release(checkpoint);
      tn_allocator_release(pool);
      tn_stream_release(stream);
    });
  });
}

TEST_F(Faults, PackedWeightsAndAResidencyFromC) {
  const TemporaryFolder folder;
  tn_checkpoint* checkpoint = nullptr;
  tn_open_options options{};
  options.struct_size = sizeof options;
  options.dequantize = 1;
  require(
      tn_checkpoint_open_with(write_gguf_model(folder, 1, 32).path.c_str(), &options, &checkpoint));
  sweep([&](const Trial& faulty) {
    tn_storage* storage = nullptr;
    tn_packed* packed = nullptr;
    tn_residency* residency = nullptr;
    faulty([&] {
      require(tn_checkpoint_load_packed(checkpoint, nullptr, &storage, &packed, 1));
      require(tn_residency_new(checkpoint, nullptr, &residency));
      require(tn_residency_acquire_weight(residency, 0, nullptr, &storage));
    });
    EXPECT_EQ(tn_residency_release_weight(residency, 0, nullptr) == TN_OK, storage != nullptr);
    faulty([&] {
      tn_storage_release(storage);
      tn_residency_release(residency);
      tn_packed_release(packed);
    });
  });
  tn_checkpoint_release(checkpoint);
}

/// Stands in for a handler's longjmp.
struct Handled : std::exception {
  explicit Handled(const char* message) : message(message) {}
  const char* what() const noexcept override { return message; }

  const char* message;
};

TEST_F(Faults, CallsFromThc) {
  const char* error = nullptr;
  THSetErrorHandler([](const char* text, void* kept) { *static_cast<const char**>(kept) = text; },
                    static_cast<void*>(&error));
  THCState* const state = THCState_alloc();
  THCudaInit(state);
  sweep([&](const Trial& faulty) {
    const auto step = [&](const auto& call) {
      return faulty([&] {
        error = nullptr;
        call();
        if (error != nullptr) {
          throw Handled(error);
        }
      });
    };
    THCudaStorage* storage = nullptr;
    if (!step([&] { storage = THCudaStorage_newWithSize2(state, 1, 2); })) {
      EXPECT_EQ(storage, nullptr);
      return;
    }
    const bool resized = step([&] { THCudaStorage_resize(state, storage, 100); });
    EXPECT_EQ(storage->size, resized ? 100 : 2);
    EXPECT_EQ(THCudaStorage_get(state, storage, 1), 2);
    step([&] { THCudaStorage_fill(state, storage, 3); });
    EXPECT_TRUE(step([&] { THCudaStorage_free(state, storage); }) ||
                faulty.source() == Source::lost_gpu);
  });
  THCudaShutdown(state);
  THCState_free(state);
  THSetErrorHandler(nullptr, nullptr);
}

}  // namespace
}  // namespace tonnage::test
