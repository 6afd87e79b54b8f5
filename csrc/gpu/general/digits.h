// How a kernel turns a flat index over several axes into a place, without dividing.
#pragma once

#include <initializer_list>
#include <vector>

#include "gpu/device/divisor.h"
#include "gpu/device/upload.h"
#include "gpu/general/products.h"

namespace xdnn::gpu {

struct Digit {
  Divisor size;
  Place step;
};

// Axes in device memory, so there may be any number.
struct Digits {
  const Digit* digits;
  int length;
  Index count;

  // Advances `place` by the low digits of `index`, and leaves the others there.
  XDNN_DEVICE void take(Index& index, Place& place) const {
    const Digit* table = global(digits);
#pragma unroll 1
    for (int i = 0; i < length; ++i) place.advance(table[i].step, table[i].size.take(index));
  }

  XDNN_DEVICE Place at(Index index, Place place = {}) const {
    take(index, place);
    return place;
  }
};

// Puts lists of axes on the device, with one upload for all.
inline std::vector<Digits> upload_digits(std::initializer_list<const Axes*> lists, Stream& stream) {
  std::vector<Digit> table;
  for (const Axes* axes : lists) {
    for (const Axis& axis : *axes) table.push_back({Divisor(axis.size), axis.step});
  }
  Digit* next = stream.scratch<Digit>(table.size());
  upload(reinterpret_cast<Byte*>(next),
         {reinterpret_cast<const Byte*>(table.data()), table.size() * sizeof(Digit)}, stream);
  std::vector<Digits> uploaded;
  for (const Axes* axes : lists) {
    uploaded.push_back({next, int(axes->size()), count(*axes)});
    next += axes->size();
  }
  return uploaded;
}

}  // namespace xdnn::gpu
