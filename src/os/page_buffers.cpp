#include "os/page_buffers.hpp"

namespace tonnage::os {

PageBuffers::Loan::Loan(PageBuffers& from) : from_(from) {
  const std::lock_guard lock(from.mutex_);
  if (!from.free_.empty()) {
    page_.splice(page_.end(), from.free_, from.free_.begin());
    return;
  }
  page_.push_back(new_page());
}

PageBuffers::Loan::~Loan() {
  const std::lock_guard lock(from_.mutex_);
  from_.free_.splice(from_.free_.begin(), page_);
}

}  // namespace tonnage::os
