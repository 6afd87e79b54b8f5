#include "cuda/narrow/supergroups.h"

#include <cstdlib>
#include <numeric>
#include <string_view>
#include <utility>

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
    const auto& [size, folded_size, factor, shift, channels, folded_channels, images] = folding;
    const unsigned width = size[2].value * channels.value;
    const T* const first = source + Index{image} * (size[0].value * size[1].value * width);
    int pixel = task, line = vectors.take(pixel) * kCount;
    Pack<T, kCount> values;
    if (folding.has_factors()) {
      int element = run.take(line);
      const int w = folded_size[2].take(pixel) * run.value - shift[2] * channels.value;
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
    const auto& [size, folded_size, factor, shift, channels, folded_channels, images] = folding;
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

Folding make_folding(const Convolution& problem, bool is_x, Shape factors, Index lead = 0) {
  Folding folding = {};
  for (int i = 0; i < kSpatialAxes; ++i) {
    const SpatialAxis& axis = problem.axes[i];
    const Index size = is_x ? axis.input : axis.output, factor = factors[i];
    const Index padding = axis.padding + (i == kSpatialAxes - 1 ? lead : 0);
    const Index shift = is_x ? padding - floor_div(padding, factor) * factor : 0;
    folding.size[i] = size, folding.folded_size[i] = ceil_div(size + shift, factor);
    folding.factor[i] = factor, folding.shift[i] = int(shift);
  }
  folding.channels = problem.groups * (is_x ? problem.channels : problem.features);
  folding.folded_channels = int(
      round_up(volume(factors) * folding.channels.value, kVectorBytes / size_of(problem.lhs.type)));
  folding.images = problem.batch;
  return folding;
}

// The factors of x, and that of y along the last axis.
std::pair<Shape, Index> choose_factors(const Convolution& problem) {
  constexpr Index kMostFoldedChannels = 64;
  const Index channels = problem.groups * problem.channels;
  Shape factors;
  bool folds = channels < kFragment;
  for (int i = 0; i < kSpatialAxes; ++i) {
    factors[i] = problem.axes[i].stride;
    folds &= factors[i] == 1 || problem.axes[i].dilation == 1;
  }
  if (!folds || volume(factors) * channels > kMostFoldedChannels) return {{1, 1, 1}, 1};
  const SpatialAxis& last = problem.axes.back();
  const Index widest = larger(volume(factors) * channels, problem.groups * problem.features);
  // Each place of a folded y adds the taps in a different order, so equal windows would give
  // results that differ in their last bits.
  const bool folds_y = last.dilation == 1 && (problem.fast_math || problem.pass == Pass::kWeights);
  Index copies = folds_y ? smaller(larger(kFragment / widest, 1), last.output) : 1;
  // Zeros past the end of y would spread a NaN of x to other taps of a weight gradient.
  while (problem.pass == Pass::kWeights && last.output % copies != 0) --copies;
  factors.back() *= copies;
  return {factors, copies};
}

// NVIDIA's libraries read this variable too, and also only once.
bool is_tf32_forbidden() {
  static const char* const value = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool forbidden = value && std::string_view(value) == "0";
  return forbidden;
}

}  // namespace

bool Folding::keeps_words(DType type) const {
  const int pixels = std::gcd(std::gcd(size[2].value, factor[2].value), shift[2]);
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

std::optional<Arrangement> arrange(const Convolution& problem) {
  constexpr Index kMostSourceBytes = 512;
  const DType type = problem.lhs.type;
  if (type == DType::kF32 && (problem.highest_precision || is_tf32_forbidden())) return {};
  const auto [factors, copies] = choose_factors(problem);
  const SpatialAxis& last = problem.axes.back();
  const Index last_reach = last.kernel + (copies - 1) * last.stride;
  const int lead = problem.pass != Pass::kData && last_reach % factors.back() != 0 &&
                   !make_folding(problem, true, factors).keeps_words(type) &&
                   make_folding(problem, true, factors, 1).keeps_words(type);
  const Folding x = make_folding(problem, true, factors, lead),
                y = make_folding(problem, false, {1, 1, copies});

  const Index to_fill =
      kFragment / std::gcd(std::gcd(problem.channels, problem.features), kFragment);
  const Index joined = x.has_factors() ? problem.groups : smaller(to_fill, problem.groups);
  Supergroups supergroups = {
      .count = int(ceil_div(problem.groups, joined)),
      .channels = int(round_up(volume(factors) * joined * problem.channels, kFragment)),
      .features = int(round_up(copies * joined * problem.features, kFragment)),
      .groups_each = int(joined),
      .groups = int(problem.groups),
      .place_channels = joined * problem.channels,
      .place_features = joined * problem.features,
      .group_channels = problem.channels,
      .group_features = problem.features,
      .copies = int(copies),
      .copy_step = int(last.stride),
      .lead = lead};
  Convolution folded;
  folded.pass = problem.pass, folded.batch = problem.batch;
  for (int i = 0; i < kSpatialAxes; ++i) {
    const SpatialAxis& axis = problem.axes[i];
    const bool is_last = i == kSpatialAxes - 1;
    const Index reach = is_last ? last_reach + lead : axis.kernel;
    folded.axes[i] = {x.folded_size[i].value, ceil_div(reach, factors[i]),
                      y.folded_size[i].value, ceil_div(axis.stride, factors[i]),
                      axis.dilation,          floor_div(axis.padding + is_last * lead, factors[i])};
    supergroups.factor[i] = factors[i], supergroups.kernel[i] = folded.axes[i].kernel;
    supergroups.plain_kernel[i] = int(axis.kernel);
  }
  const Index source_channels =
      problem.pass == Pass::kData ? supergroups.features : supergroups.channels;
  const double weights =
      double(supergroups.count) * supergroups.taps() * supergroups.channels * supergroups.features;
  // Padding each pixel to a whole vector can make an array 8 times as large, which is allowed only
  // for a small one.
  const Index copied = (x.folded_elements() + y.folded_elements()) * size_of(type);
  const Index array_bytes = problem.lhs.bytes() + problem.rhs.bytes() + problem.result.bytes();
  if (copied > larger(2 * array_bytes, Index{1} << 29)) return {};
  if (source_channels * size_of(type) > kMostSourceBytes || weights >= 0x1p26 ||
      larger(x.folded_elements(), y.folded_elements()) / problem.batch > INT32_MAX)
    return {};
  return Arrangement{supergroups, x, y, OutputTiling(folded)};
}

}  // namespace xdnn::cuda
