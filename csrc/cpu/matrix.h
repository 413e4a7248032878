// The two small matrix products of a network's layer, over one batch of points.
#pragma once

#include "cpu/simd.h"

namespace oc::OC_TARGET {

// The blocks below are sized to fill the registers: 32 with AVX-512, else 16.
constexpr int kBatchVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int kProductRows = 5;

// One unit's value at every point of the batch.
template <class T>
struct Batch {
  Vec<T> v[kBatchVectors];

  OC_INLINE T& operator[](int point) { return reinterpret_cast<T*>(v)[point]; }
};

template <class T>
struct Matrix {
  const T* data;
  int rows, columns, row_stride, column_stride;

  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

// Calls finish(row, batch) with each row of weight * in, from `row` on.
template <int kRows = kProductRows, class T, class Finish>
OC_INLINE void multiply(Matrix<T> weight, const Batch<T>* in, Finish finish, int row = 0) {
  for (; row + kRows <= weight.rows; row += kRows) {
    Batch<T> sums[kRows] = {};
    const T* w = weight.data + row * weight.row_stride;
    for (int column = 0; column < weight.columns; ++column, w += weight.column_stride) {
      OC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        OC_UNROLL
        for (int v = 0; v < kBatchVectors; ++v)
          sums[r].v[v] += in[column].v[v] * w[r * weight.row_stride];
      }
    }
    OC_UNROLL
    for (int r = 0; r < kRows; ++r) finish(row + r, sums[r]);
  }
  if constexpr (kRows > 1) multiply<kRows / 2>(weight, in, finish, row);
}

// Adds left[j] * right[i] to sums[j * columns + i], lane by lane, for the rows j from `row` on.
template <int kRows = kProductRows, class T>
OC_INLINE void add_outer_product(const Batch<T>* left, int rows, const Batch<T>* right, int columns,
                                 Vec<T>* sums, int row = 0) {
  for (; row + kRows <= rows; row += kRows) {
    Batch<T> held[kRows];
    OC_UNROLL
    for (int r = 0; r < kRows; ++r) held[r] = left[row + r];
    for (int column = 0; column < columns; ++column) {
      const Batch<T> other = right[column];
      OC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Vec<T> sum = sums[(row + r) * columns + column];
        OC_UNROLL
        for (int v = 0; v < kBatchVectors; ++v) sum += held[r].v[v] * other.v[v];
        sums[(row + r) * columns + column] = sum;
      }
    }
  }
  if constexpr (kRows > 1) add_outer_product<kRows / 2>(left, rows, right, columns, sums, row);
}

}  // namespace oc::OC_TARGET
