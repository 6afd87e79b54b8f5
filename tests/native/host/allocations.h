// Makes allocations fail. The linker sends operator new and aligned_alloc here.
#pragma once

#include <cstdint>

namespace checks {

// After `successes` allocations by the handlers, the next `failures` fail, on whatever thread.
void plan_failures(std::int64_t successes, std::int64_t failures);
// Ends the plan, and says whether any did.
bool end_failures();

// Says, for its lifetime, whether this thread runs a handler's code, and not the test's own.
class InHandler {
 public:
  explicit InHandler(bool inside);
  ~InHandler();

 private:
  bool before_;
};

}  // namespace checks
