// Valid calls at random.
#pragma once

#include "calls/request.h"

namespace checks {

// Of at most `work` multiply-adds. The handlers wake a thread for about half a million.
Request random_problem(Random& random, Index work);

}  // namespace checks
