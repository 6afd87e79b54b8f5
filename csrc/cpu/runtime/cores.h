// Keeps a thread that has just been woken off the core of the thread that woke it.
//
// In a virtual machine Linux often prefers that core to an idle one, which the host would have to
// wake first. The two threads then take turns on it for milliseconds.
#pragma once

#include <sched.h>

namespace xdnn::cpu {

#ifdef __linux__

// Negative if it is not known.
inline int current_core() { return sched_getcpu(); }

// Moves this thread to another core that it may use. Its affinity ends up as it was.
inline void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

#else

inline int current_core() { return -1; }
inline void leave_core(int) {}

#endif

}  // namespace xdnn::cpu
