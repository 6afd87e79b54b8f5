// The calls of a frozen model: layers with packed weights, and chains of convolutions.
#pragma once

#include "calls/request.h"
#include "common/packed_layout.h"

namespace checks {

// Forward convolutions, of which each can read the result of the one before. The x of all but the
// first has no values yet. If `large`, their images do not fit a second-level cache.
std::vector<Request> random_layers(Random& random, bool large);

// One layer with many weights and few pixels, of about so many multiply-adds.
Request random_wide_layer(Random& random, Index work);

// The same layer, with its weights in this layout.
Request packed(Request layer, const xdnn::PackedLayout& layout);

Request chained(const std::vector<Request>& layers);

}  // namespace checks
