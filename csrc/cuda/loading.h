// Whether the kernels can run on a GPU, and putting their code there. This header needs no CUDA
// compiler.
#pragma once

#include <string>
#include <vector>

namespace xdnn::cuda {

// Why this machine's driver, or one of these GPUs, cannot run the kernels. Empty without a driver.
// No other GPU is touched, since another process may own it.
std::string device_error(const std::vector<int>& devices);

// Loads every kernel of the extension on the current GPU, unless that has been done.
//
// CUDA would load each at its first launch, and may then wait for all running kernels. One of those
// may be a collective that waits for this thread's next launch, and the program would hang.
void load_kernels();

struct Inventory {
  std::vector<std::string> kernels;  // The mangled names of those that `load_kernels` loads.
  std::vector<int> devices;          // On which it has done so.
};

Inventory inventory();

}  // namespace xdnn::cuda
