// What a call must return, from naive loops in double precision that share no code with csrc/.
#pragma once

#include "oracle/steps.h"

namespace checks {

// For each result of a valid request.
using Expected = std::vector<std::vector<Estimate>>;

Expected expected_results(const Request& request);

// Describes the first wrong element. Empty if there is none.
std::string mismatch(const std::vector<Tensor>& results, const Expected& expected);

}  // namespace checks
