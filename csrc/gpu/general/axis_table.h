// How a kernel turns a flat index over several axes into a `Place`, without a division instruction.
#pragma once

#include <initializer_list>
#include <vector>

#include "gpu/device/divisor.h"
#include "gpu/device/upload.h"
#include "gpu/general/products.h"

namespace xdnn::gpu {

struct AxisEntry {
  Divisor64 size;
  Place step;
};

// A list of axes, the fastest first. It lies in device memory, so it may have any length.
struct AxisTable {
  const AxisEntry* entries;
  int length;
  Index count;

  // Advances `place` by the position on these axes that `index` encodes, and divides `index` by
  // their sizes.
  XDNN_DEVICE void take(Index& index, Place& place) const {
    const AxisEntry* table = global(entries);
#pragma unroll 1
    for (int i = 0; i < length; ++i) place.advance(table[i].step, table[i].size.take(index));
  }

  XDNN_DEVICE Place at(Index index, Place place = {}) const {
    take(index, place);
    return place;
  }
};

// Puts lists of axes on the device, with one upload for all.
inline std::vector<AxisTable> upload_axes(std::initializer_list<const Axes*> lists,
                                          Stream& stream) {
  std::vector<AxisEntry> table;
  for (const Axes* axes : lists) {
    for (const Axis& axis : *axes) table.push_back({Divisor64(axis.size), axis.step});
  }
  AxisEntry* next = stream.workspace<AxisEntry>(table.size());
  upload(reinterpret_cast<Byte*>(next),
         {reinterpret_cast<const Byte*>(table.data()), table.size() * sizeof(AxisEntry)}, stream);
  std::vector<AxisTable> uploaded;
  for (const Axes* axes : lists) {
    uploaded.push_back({next, int(axes->size()), count(*axes)});
    next += axes->size();
  }
  return uploaded;
}

}  // namespace xdnn::gpu
