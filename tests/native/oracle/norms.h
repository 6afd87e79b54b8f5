// What a call of a norm's target must return.
#pragma once

#include "oracle/reference.h"

namespace checks {

Expected expected_norm(const Request& request);

}  // namespace checks
