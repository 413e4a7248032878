// The mean of several modules' slopes, with one sort: `maps.Ensemble`, forward only.
#include "core/entry.h"
#include "core/logarithm.h"
#include "cpu/module.h"
#include "cpu/parallel.h"
#include "cpu/perceptron.h"
#include "cpu/slab.h"
#include "cpu/sort_tile.h"
#include "cpu/walk.h"

namespace oc::OC_TARGET {
namespace {

// `weights` holds the log-slope and the centre, and then each member's parameters in turn.
struct ServeNetworksArgs : MapNetworkArgs {
  int members;
  double spread, share;
  Array weights;
  OC_FIELDS(outer, inner, width, sees_sorted, hidden, members, spread, share, x, weights, out)
};

// A task is a batch of a few tiles, as in map_network.cpp.
template <class T>
class Worker {
  using L = Tile<T>;
  using V = Vec<T>;
  static constexpr int kStep = L::kRows, kRows = Perceptron<T>::kRows;
  // Its slopes are finished, and its largest result is 0.
  static constexpr Formula kFormula{false, false, false, true, true};

  struct Held {
    T *logits, *m;
    int32_t* order;
  };

 public:
  Worker(Arena& arena, const ServeNetworksArgs& args)
      : args_(args),
        member_(args),
        slabs_(arena, args),
        sorter_(arena, args.width),
        network_(arena, member_),
        spare_(slabs_.template take<T>(arena)),
        walked_(slabs_.template take<T>(arena)) {
    for (Held& tile : tiles_) {
      tile.logits = slabs_.template take<T>(arena), tile.m = slabs_.template take<T>(arena);
      tile.order = slabs_.template take<int32_t>(arena);
    }
  }

  void run(int64_t first, int64_t end) {
    const T* const weights = args_.weights.as<T>();
    const T slope = exponential(clamp<T>(weights[0], -kWidestExponent<T>, kWidestExponent<T>));
    const int size = slabs_.size();
    for (int64_t batch = first; batch < end; ++batch) {
      const int tiles = ceil_div<int>(lesser<int64_t>(kRows, args_.rows() - batch * kRows), kStep);
      if (tiles < kBatchVectors) memset(network_.features(), 0, args_.width * sizeof(Batch<T>));
      for (int v = 0; v < tiles; ++v) {
        slabs_.seek(batch * kBatchVectors + v, end * kBatchVectors);
        slabs_.read(args_.x, spare_);
        sorter_(spare_, tiles_[v].logits, tiles_[v].order, slabs_.ahead(args_.x));
        put_features(args_.sees_sorted ? tiles_[v].logits : spare_, v, slope, weights[1]);
        slabs_.fill(tiles_[v].m, (1 - args_.share) * slope);
      }
      T* next = args_.weights.as<T>() + 2;
      for (int i = 0; i < args_.members; ++i) {
        next = take_member(next);
        add_slopes(tiles, args_.share / args_.members * slope);
      }
      for (int v = 0; v < tiles; ++v) {
        const Held& tile = tiles_[v];
        slabs_.seek(batch * kBatchVectors + v, end * kBatchVectors);
        before_walk<L>(kFormula, size, tile.logits, walked_, tile.m);
        const Bits<V> spoiled = walk_forward<L>(kFormula, size, walked_, tile.m, {});
        after_walk<L>(kFormula, size, tile.logits, walked_);
        slabs_.scatter(walked_, tile.order, spare_, slabs_.ahead(args_.out));
        if (any(spoiled)) slabs_.fill_rows(spare_, spoiled, kNaN<T>);
        slabs_.write(args_.out, spare_);
      }
    }
  }

 private:
  // The networks see (slope * x - centre) / spread, and read that as any module reads logits.
  void put_features(const T* logits, int v, T slope, T centre) const {
    const V lowest = lowest_feature(logits, slabs_.size());
    for (int i = 0; i < args_.width; ++i) {
      const V x = feature(load<V>(logits + i * kStep), lowest);
      store(walked_ + i * kStep, (x * slope - centre) / T(args_.spread));
    }
    const V lowest_seen = lowest_feature(walked_, slabs_.size());
    for (int i = 0; i < args_.width; ++i) {
      network_.features()[i].v[v] = feature(load<V>(walked_ + i * kStep), lowest_seen);
    }
  }

  // Points the network at one member's parameters, and returns where the next member's start.
  T* take_member(T* next) {
    const Levels levels(args_);
    for (int l = 0; l < levels.layers; ++l) {
      const int outputs = l + 1 < levels.layers ? levels.size[l + 1] : args_.width;
      member_.parameters[2 * l].data = next, next += outputs * levels.size[l];
      member_.parameters[2 * l + 1].data = next, next += outputs;
    }
    return next;
  }

  // Position 0 of the walk has no slope.
  void add_slopes(int tiles, T share) const {
    network_.find_hidden();
    network_.find_slopes();
    for (int v = 0; v < tiles; ++v) {
      for (int i = 1; i < args_.width; ++i) {
        const V m = softplus(centred(args_.module_formula(), network_.slopes()[i - 1].v[v])).value;
        store(tiles_[v].m + i * kStep, load<V>(tiles_[v].m + i * kStep) + m * share);
      }
    }
  }

  const ServeNetworksArgs& args_;
  MapNetworkArgs member_;
  Slabs<L> slabs_;
  Sorter<L> sorter_;
  Perceptron<T> network_;
  T *spare_, *walked_;
  Held tiles_[kBatchVectors] = {};
};

template <class T>
size_t run(const ServeNetworksArgs& args, const Launch& launch) {
  const Workers<Worker<T>, ServeNetworksArgs> workers(
      args, launch, ceil_div<int64_t>(args.rows(), Perceptron<T>::kRows),
      args.rows() * (args.width + args.members * Levels(args).products() / kProductsAnElement));
  if (!workers.lacks_scratch()) workers.run();
  return workers.scratch_bytes();
}

size_t run_serve_networks(const ServeNetworksArgs& args, const Launch& launch) {
  return args.weights.dtype == DType::kFloat64 ? run<double>(args, launch)
                                               : run<float>(args, launch);
}

size_t serves_networks(const MapNetworkArgs& args) {
  return args.width <= kMaxModuleWidth && Levels(args).widest_hidden() <= kMaxModuleUnits;
}

}  // namespace

OC_KERNEL(serve_networks, ServeNetworksArgs, run_serve_networks);
OC_QUESTION(serves_networks, MapNetworkArgs, serves_networks);

}  // namespace oc::OC_TARGET
