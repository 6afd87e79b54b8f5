// The sums of a norm that are too long for f32: along a row, and over the rows of a gradient.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/kernels/contracts/norm.h"
#include "cpu/runtime/memory.h"

namespace xdnn::cpu {

// The statistics of some columns of one row.
struct RowMoments {
  double count = 0, mean = 0, variance = 0, gradient_mean = 0, covariance = 0;

  static RowMoments of(const Moments& moments, Index m, Index columns, bool backward) {
    return {double(columns), double(moments.mean[m]) + moments.mean_rest[m], moments.variance[m],
            backward ? moments.gradient_mean[m] : 0, backward ? moments.covariance[m] : 0};
  }

  // By the formulas of Chan, Golub and LeVeque, which cancel nothing.
  void include(const RowMoments& other) {
    if (count == 0) {
      *this = other;
      return;
    }
    const double kept = count / (count + other.count), added = 1 - kept;
    const double step = other.mean - mean, gradient_step = other.gradient_mean - gradient_mean;
    count += other.count;
    mean += added * step;
    gradient_mean += added * gradient_step;
    variance = kept * variance + added * (other.variance + kept * step * step);
    covariance = kept * covariance + added * (other.covariance + kept * step * gradient_step);
  }

  void store(Moments& moments, Index m) const {
    moments.mean[m] = float(mean);
    moments.mean_rest[m] = float(mean - moments.mean[m]);
    moments.variance[m] = float(variance);
    moments.gradient_mean[m] = float(gradient_mean);
    moments.covariance[m] = float(covariance);
  }
};

// One task's sums for dscale or dbias. The kernels add to them in f32, and each segment of terms
// then moves to a total in f64.
class GradientSums {
 public:
  // Returns zeros for the kernels to add to.
  Byte* start(Index rows, Index columns, Index stride) {
    rows_ = rows, columns_ = columns, count_ = rows * stride / 4, terms_ = 0, totals_ = nullptr;
    sums_ = {memory_.reserve(4 * count_), stride};
    std::fill_n(values(), count_, 0.f);
    return sums_.data;
  }

  // Call it before the kernels add so many terms to each sum.
  void make_room(Index terms) {
    if (terms_ + terms > kSegmentTerms) {
      if (!totals_) {
        totals_ = reinterpret_cast<double*>(total_memory_.reserve(8 * count_));
        std::fill_n(totals_, count_, 0.);
      }
      float* const sums = values();
      for (Index i = 0; i < count_; ++i) totals_[i] += std::exchange(sums[i], 0.f);
      terms_ = 0;
    }
    terms_ += terms;
  }

  void finish(Rows target) {
    for (Index i = 0; totals_ && i < count_; ++i) values()[i] = float(totals_[i] + values()[i]);
    for (Index m = 0; m < rows_; ++m) std::memcpy(target[m], sums_[m], 4 * columns_);
  }

 private:
  // A mean over pixels after the norm makes all terms equal. Each addition then rounds the same
  // way, and the error grows with the length of a segment, not with its root.
  static constexpr Index kSegmentTerms = 64;

  float* values() const { return reinterpret_cast<float*>(sums_.data); }

  Scratch memory_, total_memory_;
  Rows sums_;
  double* totals_;
  Index rows_, columns_, count_, terms_;
};

}  // namespace xdnn::cpu
