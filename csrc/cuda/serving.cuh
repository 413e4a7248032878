// What the calibrator's kernel for a row's head leaves for those that write the whole row.
#pragma once

#include "core/serving.h"

namespace oc::cuda {

template <class T>
struct HeadSummary {
  ServedTail<T> tail;
  T highest;
  // The head's part of the row's total. For probabilities that is a sum of masses, of which this
  // holds what the head has beyond the tail's base. For logits it is the lowest result that is no
  // mask's. NaN spoils the row.
  T total;
};

template <class T>
struct Heads {
  const int64_t* classes;  // by row and rank, as are the results
  T* results;
  HeadSummary<T>* summaries;
};

// Returns how many partial totals serve_tails needs room for.
int64_t count_tail_totals(const ServeRowsArgs& args);

template <class T>
void serve_tails(const ServeRowsArgs& args, Heads<T> heads, double* totals, const Launch& launch);

// In serve_correction.cu.
void serve_correction(const ServeRowsArgs& args, const Launch& launch);

}  // namespace oc::cuda
