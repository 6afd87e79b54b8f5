#include "gpu/device/upload.h"

#include <cstring>

namespace xdnn::gpu {
namespace {

struct Upload {
  static constexpr int kThreads = 64, kWords = 128;
  std::uint64_t words[kWords];
  std::uint64_t* target;
  int count;

  XDNN_DEVICE void operator()(Item item) const {
    for (int i = item.thread(); i < count; i += kThreads) target[i] = words[i];
  }
};

}  // namespace

void upload(Byte* target, std::span<const Byte> bytes, Stream& stream) {
  for (std::size_t done = 0; done < bytes.size(); done += sizeof(Upload::words)) {
    Upload kernel = {};
    kernel.target = reinterpret_cast<std::uint64_t*>(target + done);
    kernel.count = int(smaller((bytes.size() - done) / 8, Upload::kWords));
    std::memcpy(kernel.words, &bytes[done], 8 * kernel.count);
    stream.launch(kernel, 1);
  }
}

}  // namespace xdnn::gpu
