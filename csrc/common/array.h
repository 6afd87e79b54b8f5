// An operand or a result of a call.
#pragma once

#include "common/small_vector.h"
#include "common/types.h"

namespace xdnn {

// The address of every array of a call that is only planned. It is not null, since null marks an
// absent array, and it is as aligned as a device's buffers are. Nothing can be read there.
inline Byte* placeholder_address() { return reinterpret_cast<Byte*>(256); }

using Dimensions = SmallVector<Index, 6>;

// A dense row-major array.
struct Array {
  Byte* data = nullptr;
  DType type = DType::kF32;
  Dimensions shape;

  int rank() const { return static_cast<int>(shape.size()); }

  // The product of the sizes from `axis` on.
  Index elements(int axis = 0) const {
    Index count = 1;
    for (; axis < rank(); ++axis) count *= shape[axis];
    return count;
  }

  Index bytes() const { return elements() * size_of(type); }

  // In elements. It is 0 along an axis of size 1, so that the array broadcasts there, and for every
  // axis of an absent array.
  Index stride(int axis) const {
    return axis >= rank() || shape[axis] == 1 ? 0 : elements(axis + 1);
  }
};

}  // namespace xdnn
