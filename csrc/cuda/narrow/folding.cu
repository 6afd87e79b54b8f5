// Folding an array in a pass of its own, and unfolding a result.
#include <numeric>

#include "cuda/narrow/supergroups.h"
#include "gpu/device/epilogue.h"

namespace xdnn::cuda {
namespace {

// A thread writes one vector. A block stays within one image, where an index has 32 bits.
template <class T>
struct Fold {
  static constexpr int kThreads = 256, kCount = kVectorBytes / sizeof(T);
  Folding folding;
  const T* source;
  Pack<T, kCount>* target;
  // `run` counts the values of a folded pixel that are contiguous in the source.
  Divisor32 vectors, blocks, run;
  int tasks;

  XDNN_DEVICE void operator()(Item item) const {
    int image = int(item.group());
    const int task = blocks.take(image) * kThreads + item.thread();
    if (task >= tasks) return;
    const auto& [size, folded_size, factor, shift, last_step, channels, folded_channels, images] =
        folding;
    const unsigned width = size[2].value * channels.value;
    const T* const first = source + Index{image} * (size[0].value * size[1].value * width);
    int pixel = task, line = vectors.take(pixel) * kCount;
    Pack<T, kCount> values;
    if (folding.has_factors()) {
      int element = run.take(line);
      const int w = (folded_size[2].take(pixel) * last_step - shift[2]) * channels.value;
      const int h = folded_size[1].take(pixel) * factor[1].value - shift[1];
      const int d = pixel * factor[0].value - shift[0];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        int plane = line;
        const unsigned y = h + factor[1].take(plane), z = d + plane, x = w + element;
        const bool inside = x < width && y < unsigned(size[1].value) &&
                            z < unsigned(size[0].value) && plane < factor[0].value;
        values[i] = inside ? first[(z * size[1].value + y) * width + x] : T{};
        if (++element == run.value) element = 0, ++line;
      }
    } else {
      const T* const channel_values = first + pixel * channels.value + line;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = line + i < channels.value ? channel_values[i] : T{};
    }
    target[Index{image} * tasks + task] = values;
  }
};

// A thread finishes up to four channels of a pixel. T is the type of the sums.
template <class T, bool kPlain>
struct Unfold {
  static constexpr int kThreads = 256, kResident = kPlain ? 5 : 2;
  Folding folding;
  const T* sums;
  Divisor32 quads, blocks;
  int tasks;
  Epilogue epilogue;
  Direct direct;

  XDNN_DEVICE void operator()(Item item) const {
    int image = int(item.group());
    int pixel = blocks.take(image) * kThreads + item.thread();
    if (pixel >= tasks) return;
    const auto& [size, folded_size, factor, shift, last_step, channels, folded_channels, images] =
        folding;
    const int column = 4 * quads.take(pixel), count = min(4, channels.value - column);
    const Index row = Index{image} * (size[0].value * size[1].value * size[2].value) + pixel;
    const T* pixel_sums = sums + row * folded_channels + column;
    if (folding.has_factors()) {
      int offset = column, place_stride = channels.value, stride = folded_channels;
#pragma unroll
      for (int i = kSpatialAxes - 1; i >= 0; --i) {
        int position = size[i].take(pixel) + shift[i];
        offset += factor[i].take(position) * place_stride;
        offset += position * stride;
        place_stride *= factor[i].value, stride *= folded_size[i].value;
      }
      pixel_sums = sums + Index{image} * stride + offset;
    }
    Float4 quad[1] = {};
    const Float4& v = quad[0];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) quad[0][i] = widen(pixel_sums[i]);
    }
    direct.repair<1>(quad, row, column, [](int) { return 0; });
    if constexpr (kPlain) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < count)
          reinterpret_cast<T*>(epilogue.result)[row * channels.value + column + i] =
              narrow<T>(v[i]);
      }
    } else {
      epilogue.store4(row, column, v, count);
    }
  }
};

}  // namespace

bool Folding::keeps_words(DType type) const {
  const int pixels =
      std::gcd(std::gcd(size[2].value, factor[2].value), std::gcd(shift[2], last_step));
  return Index{pixels} * channels.value * size_of(type) % kWordBytes == 0;
}

FoldedImages Folding::read(const Array& array, Stream& stream) const {
  FoldedImages plain = {{array.data, folded_channels, array.type}, !is_identity()};
  if (is_identity()) return plain;
  if (keeps_words(array.type)) {
    for (int i = 0; i < kSpatialAxes; ++i) {
      const auto count = [&](Index pixels) {
        return int(i < kSpatialAxes - 1
                       ? pixels
                       : pixels * channels.value * size_of(array.type) / kWordBytes);
      };
      plain.factor[i] = count(factor[i].value);
      plain.size[i] = count(size[i].value), plain.shift[i] = count(shift[i]);
      plain.last_step = count(last_step);
    }
    return plain;
  }
  const Index bytes = folded_elements() * size_of(array.type),
              tasks = bytes / kVectorBytes / images;
  const Images copy(stream.workspace<Byte>(bytes), folded_channels, array.type);
  const auto launch = [&]<class T>(T) {
    const Index blocks = ceil_div(tasks, Fold<T>::kThreads);
    auto* target = reinterpret_cast<Pack<T, Fold<T>::kCount>*>(const_cast<Byte*>(copy.data));
    stream.launch(Fold<T>{*this, reinterpret_cast<const T*>(array.data), target, copy.pixel_vectors,
                          blocks, Index{factor[2].value} * channels.value, int(tasks)},
                  blocks * images);
  };
  array.type == DType::kF32 ? launch(std::uint32_t{}) : launch(std::uint16_t{});
  return {copy};
}

void Folding::unfold(const Convolution& problem, const Array& sums, Stream& stream) const {
  const Epilogue epilogue = prepare_epilogue(problem, stream);
  const Index quads = ceil_div(channels.value, 4);
  const Index tasks = quads * size[0].value * size[1].value * size[2].value;
  const auto launch = [&]<class T, bool kPlain>(T, std::bool_constant<kPlain>) {
    const Index blocks = ceil_div(tasks, Unfold<T, kPlain>::kThreads);
    stream.launch(Unfold<T, kPlain>{*this, reinterpret_cast<const T*>(sums.data), quads, blocks,
                                    int(tasks), epilogue, Direct(problem)},
                  blocks * images);
  };
  if (epilogue.is_plain(sums.type))
    with_float(sums.type, [&](auto x) { launch(x, std::true_type{}); });
  else
    launch(float{}, std::false_type{});
}

}  // namespace xdnn::cuda
