// Spoils a valid call at random.
#pragma once

#include "calls/request.h"

namespace checks {

// So that no handler may accept it.
void break_call(Random& random, Request& request);

// Changes sizes, types or attributes, to extreme values too. The call may still be valid.
void disturb_call(Random& random, Request& request);

}  // namespace checks
