// Switches the flag that makes a storage of PyTorch's refuse to give its address. PyTorch offers
// both calls to Python only from 2.13, and before that has no way to clear the flag, so
// _sleepers.py compiles this against the installed PyTorch, with private members in reach.
#include <c10/core/StorageImpl.h>

extern "C" [[gnu::visibility("default")]] void tonnage_lock(c10::StorageImpl* storage,
                                                            const char* message) {
  // In spite of its name, this keeps the data.
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

extern "C" [[gnu::visibility("default")]] void tonnage_unlock(c10::StorageImpl* storage) {
  storage->throw_on_immutable_data_ptr_ = false;
  storage->get_extra_meta().custom_data_ptr_error_msg_.reset();
  storage->refresh_has_data_ptr_check();
}
