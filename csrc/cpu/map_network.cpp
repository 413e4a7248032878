// A whole module on a batch of a few tiles, which stays in cache from the sort to the unsort.
#include "core/entry.h"
#include "cpu/module.h"
#include "cpu/parallel.h"
#include "cpu/perceptron.h"
#include "cpu/slab.h"
#include "cpu/sort_tile.h"
#include "cpu/walk.h"

namespace oc::OC_TARGET {
namespace {

// The batches whose gradients for the parameters are summed before those move to float64.
constexpr int kBatchesASum = 64;

// One thread's buffers. A task is a batch, and each of its tiles is one vector of the network's.
template <class T>
class Worker {
  using L = Tile<T>;
  using V = Vec<T>;
  using Lanes = Bits<V>;
  static constexpr int kStep = L::kRows, kRows = Perceptron<T>::kRows;

  // What a tile holds while the network runs.
  struct Held {
    T* logits;  // in the order that the network sees them, or on the way forward sorted
    T* grad;    // for the sorted logits
    int32_t* order;
    Lanes spoiled;
  };

 public:
  Worker(Arena& arena, const MapNetworkArgs& args)
      : args_(args),
        f_(args.module_formula()),
        slabs_(arena, args),
        sorter_(arena, args.grad.data ? 1 : args.width),
        network_(arena, args),
        spare_(slabs_.template take<T>(arena, 2)),
        walked_(slabs_.template take<T>(arena)),
        m_(slabs_.template take<T>(arena)) {
    for (Held& tile : tiles_) {
      tile.logits = slabs_.template take<T>(arena);
      tile.grad = slabs_.template take<T>(arena, args.grad.data ? 1 : 0);
      tile.order = slabs_.template take<int32_t>(arena);
    }
  }

  void run(int64_t first, int64_t end) {
    end_ = end * kBatchVectors;
    network_.clear_sums();
    for (batch_ = first; batch_ < end; ++batch_) {
      rows_ = static_cast<int>(lesser<int64_t>(kRows, args_.rows() - batch_ * kRows));
      network_.seek(batch_ * kRows, rows_);
      if (rows_ < kRows) memset(network_.features(), 0, args_.width * sizeof(Batch<T>));
      args_.grad.data ? backward() : forward();
      if ((batch_ + 1) % kBatchesASum == 0 || batch_ + 1 == end) network_.widen_sums();
    }
  }

  void add_sums(const Worker& other) { network_.add_sums(other.network_); }
  void write_sums() const { network_.write_sums(); }

 private:
  template <class F>
  OC_INLINE void for_each_tile(F f) {
    for (int v = 0; v * kStep < rows_; ++v) {
      slabs_.seek(batch_ * kBatchVectors + v, end_);
      f(tiles_[v], v);
    }
  }

  void forward() {
    for_each_tile([&](Held& tile, int v) {
      slabs_.read(args_.x, spare_);
      sorter_(spare_, tile.logits, tile.order, slabs_.ahead(args_.x));
      if (args_.order.data) slabs_.template transfer_saved_order<true>(tile.order);
      put_features(args_.sees_sorted ? tile.logits : spare_, v);
    });
    network_.find_hidden();
    network_.find_slopes();
    if (args_.kept.data) network_.template transfer_kept<true>();
    for_each_tile([&](Held& tile, int v) {
      const int size = slabs_.size();
      take_slopes(v);
      before_walk<L>(f_, size, tile.logits, walked_, m_);
      tile.spoiled = walk_forward<L>(f_, size, walked_, m_, slabs_.ahead(args_.x));
      after_walk<L>(f_, size, tile.logits, walked_);
      slabs_.scatter(walked_, tile.order, spare_, slabs_.ahead(args_.out));
      write_out(spare_, tile.spoiled);
    });
  }

  void backward() {
    network_.template transfer_kept<false>();
    network_.find_slopes();
    for_each_tile([&](Held& tile, int v) {
      const int size = slabs_.size();
      slabs_.read(args_.x, tile.logits);
      slabs_.read(args_.grad, tile.grad);
      slabs_.template transfer_saved_order<false>(tile.order);
      T* const y = args_.sees_sorted ? tile.logits : walked_;
      if (y != tile.logits) memcpy(y, tile.logits, size * sizeof(T));
      slabs_.gather_two(y, tile.grad, tile.order, spare_, slabs_.ahead(args_.x),
                        slabs_.ahead(args_.grad));
      put_features(tile.logits, v);

      T* const grad_m = spare_;
      take_slopes(v);
      before_walk<L>(f_, size, y, walked_, m_);
      tile.spoiled = walk_backward<L>(f_, size, walked_, m_, tile.grad, grad_m, {}, {});
      after_walk_backward<L>(f_, tile.grad, grad_m);
      Batch<T>* const slopes = network_.slopes();
      const Lanes spoiled = tile.spoiled;
      for (int i = 1, width = args_.width; i < width; ++i) {
        slopes[i - 1].v[v] = spoiled ? V{} : load<V>(grad_m + i * kStep);
      }
    });
    // Tiles past the last row add nothing to any gradient.
    for (int v = ceil_div(rows_, kStep); v < kBatchVectors; ++v) {
      for (int i = 0; i < args_.width - 1; ++i) network_.slopes()[i].v[v] = V{};
    }
    network_.backpropagate();
    if (!args_.out.data) return;
    for_each_tile([&](Held& tile, int v) {
      if (args_.sees_sorted) add_feature_grad(tile.logits, v, tile.grad);
      slabs_.scatter(tile.grad, tile.order, spare_, slabs_.ahead(args_.out));
      if (!args_.sees_sorted) add_feature_grad(tile.logits, v, spare_);
      write_out(spare_, tile.spoiled);
    });
  }

  void put_features(const T* logits, int v) const {
    const V lowest = lowest_feature(logits, slabs_.size());
    Batch<T>* const features = network_.features();
    for (int i = 0, width = args_.width; i < width; ++i) {
      features[i].v[v] = feature(load<V>(logits + i * kStep), lowest);
    }
  }

  void add_feature_grad(const T* logits, int v, T* total) const {
    const int width = args_.width;
    const Batch<T>* const grad = network_.features();
    const V lowest = lowest_feature(logits, slabs_.size());
    V masked{}, ties{};
    for (int i = 0; i < width; ++i) {
      const V x = load<V>(logits + i * kStep);
      masked += x > kMaskLevel<T> ? V{} : grad[i].v[v];
      ties += bounded(x) == lowest ? splat<V>(1) : V{};
    }
    const V share = masked / ties;
    for (int i = 0; i < width; ++i) {
      const V own = feature_grad(load<V>(logits + i * kStep), grad[i].v[v], lowest, share);
      store(total + i * kStep, load<V>(total + i * kStep) + own);
    }
  }

  // Position 0 of the walk has no slope, and before_walk gives it the offset.
  void take_slopes(int v) const {
    const Batch<T>* const slopes = network_.slopes();
    T* const m = m_;
    store(m, V{});
    for (int i = 1, width = args_.width; i < width; ++i) store(m + i * kStep, slopes[i - 1].v[v]);
  }

  void write_out(T* slab, Lanes spoiled) const {
    if (any(spoiled)) slabs_.fill_rows(slab, spoiled, kNaN<T>);
    slabs_.write(args_.out, slab);
  }

  const MapNetworkArgs& args_;
  Formula f_;
  Slabs<L> slabs_;
  Sorter<L> sorter_;
  Perceptron<T> network_;
  T *spare_, *walked_, *m_;
  Held tiles_[kBatchVectors] = {};
  int64_t batch_ = 0, end_ = 0;  // the current batch, and the tile where this worker's end
  int rows_ = 0;
};

template <class T>
size_t run(const MapNetworkArgs& args, const Launch& launch) {
  const Levels levels(args);
  const int64_t rows = args.rows(), elements = rows * args.width;
  const Workers<Worker<T>, MapNetworkArgs> workers(
      args, launch, ceil_div<int64_t>(rows, Perceptron<T>::kRows),
      elements + rows * levels.products() / kProductsAnElement);
  if (workers.lacks_scratch()) return workers.scratch_bytes();
  expect_writes(args.out.data, elements * element_size(args.out.dtype));
  if (!args.grad.data) {
    expect_writes(args.order.data, elements);
    expect_writes(args.kept.data, rows * levels.kept_units() * sizeof(T));
  }
  workers.run_and_sum(args.sums_parameters());
  return workers.scratch_bytes();
}

// The order and the hidden levels are kept. The slopes are computed again, which costs about as
// much as keeping them. A module with no kernel keeps nothing.
size_t kept_bytes(const MapNetworkArgs& args) {
  const Levels levels(args);
  if (args.width > kMaxModuleWidth || levels.widest_hidden() > kMaxModuleUnits) return 0;
  const size_t unit_bytes = args.dtype == DType::kFloat64 ? sizeof(double) : sizeof(float);
  return kKeptRows * (args.width + levels.kept_units() * unit_bytes);
}

size_t run_map_network(const MapNetworkArgs& given, const Launch& launch) {
  MapNetworkArgs args = given;
  if (args.kept.data) {
    Arena kept(given.kept.data);
    args.order.data = kept.take<uint8_t>(args.rows() * args.width);
    args.order.dtype = DType::kUInt8;
    args.kept.data = kept.take<char>(0);
  }
  return args.is_double() ? run<double>(args, launch) : run<float>(args, launch);
}

}  // namespace

OC_KERNEL(map_network, MapNetworkArgs, run_map_network);
OC_QUESTION(kept_rows, MapNetworkArgs, kept_rows);
OC_QUESTION(kept_bytes, MapNetworkArgs, kept_bytes);

}  // namespace oc::OC_TARGET
