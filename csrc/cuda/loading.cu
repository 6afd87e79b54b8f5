#include "cuda/loading.h"

#include <algorithm>
#include <future>
#include <mutex>

#include "gpu/device/platform.h"

namespace xdnn::cuda {
namespace {

using gpu::check;

struct Registry {
  std::vector<std::pair<const void*, const char*>> kernels;  // Complete once the module is loaded.
  std::mutex mutex;
  std::vector<int> devices;
};

// A function, because other files add their kernels before this file's variables are constructed.
Registry& registry() {
  static Registry instance;
  return instance;
}

// It is compiled for the same GPUs as all other kernels, and is quick to load.
__global__ void probe() {}

std::string probe_error(int device) {
  const std::string name = "GPU " + std::to_string(device);
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  cudaError_t status = cudaSetDevice(device);
  if (status != cudaSuccess) return name + " cannot be used: " + cudaGetErrorString(status);
  if (major < 8) return name + " has a compute capability below 8.0";
  cudaFuncAttributes attributes;
  status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaSuccess) return {};
  return "the extension has no code that " + name + " can run (" + cudaGetErrorString(status) +
         "); build it with -Ccmake.define.CMAKE_CUDA_ARCHITECTURES=" +
         std::to_string(10 * major + minor) + "-real";
}

}  // namespace

std::string device_error(const std::vector<int>& devices) {
  int driver = 0, count = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return {};
  if (cudaGetDeviceCount(&count) == cudaErrorInsufficientDriver)
    return "the driver is older than the CUDA toolkit that built the extension";
  for (const int device : devices) {
    // On a thread of its own, which leaves the caller's current GPU and last error as they are.
    std::string error = std::async(std::launch::async, probe_error, device).get();
    if (!error.empty()) return error;
  }
  return {};
}

void load_kernels() {
  int device;
  check(cudaGetDevice(&device));
  auto& [kernels, mutex, devices] = registry();
  const std::lock_guard lock(mutex);
  if (std::ranges::find(devices, device) != devices.end()) return;
  cudaFuncAttributes attributes;
  for (const auto& [kernel, name] : kernels) check(cudaFuncGetAttributes(&attributes, kernel));
  devices.push_back(device);
}

Inventory inventory() {
  auto& [kernels, mutex, devices] = registry();
  const std::lock_guard lock(mutex);
  Inventory result = {{}, devices};
  for (const auto& [kernel, name] : kernels) result.kernels.push_back(name);
  return result;
}

}  // namespace xdnn::cuda

// The code that nvcc generates announces each kernel to the runtime while the module loads. The
// linker's `--wrap` sends those calls through here, so no kernel has to be listed by hand.
extern "C" {

void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*,
                                   dim3*, dim3*, int*);

void __wrap___cudaRegisterFunction(void** module, const char* kernel, char* device_kernel,
                                   const char* name, int thread_limit, uint3* thread, uint3* block,
                                   dim3* block_size, dim3* grid_size, int* warp_size) {
  xdnn::cuda::registry().kernels.emplace_back(kernel, name);
  __real___cudaRegisterFunction(module, kernel, device_kernel, name, thread_limit, thread, block,
                                block_size, grid_size, warp_size);
}
}
