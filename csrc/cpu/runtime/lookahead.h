// Between two layers a thread waits, for the slowest worker and then for XLA. A served model runs
// the same layers in the same order in every call, so the thread can spend that time fetching the
// weights that it will start on. It learns which those are from the call before.
#pragma once

#include "common/types.h"

namespace xdnn::cpu {

// Says which weights this thread reads first in the current layer.
void note_first_weights(const Byte* data, Index bytes);

// Prefetches a few lines of the weights that last followed those, and returns whether any were
// left. They are never read, so it does not matter if they have been freed.
bool prefetch_next_weights();

}  // namespace xdnn::cpu
