// Lanes that part at a branch meet again at the first instruction that every path from it passes:
// its immediate post-dominator. This is Cooper, Harvey and Kennedy's iteration, run from the exit.
#include "program.h"

namespace emulator {
namespace {

using Graph = std::vector<std::vector<int>>;

// Each instruction's successors. The exit is one more node, after the last.
Graph successors(const std::vector<Instruction>& code) {
  const int exit = code.size();
  Graph after(exit + 1);
  for (int at = 0; at < exit; ++at) {
    const Control control = code[at].control;
    if (control == Control::kBranch) after[at].push_back(code[at].target);
    if (control == Control::kExit) after[at].push_back(exit);
    if (after[at].empty() || code[at].guarded) after[at].push_back(at + 1);
  }
  return after;
}

// The order in which a depth-first search, backward from the exit, finishes with the nodes.
std::vector<int> finishing_order(const Graph& after) {
  Graph before(after.size());
  for (size_t at = 0; at < after.size(); ++at) {
    for (const int next : after[at]) before[next].push_back(at);
  }
  std::vector<int> order, path{static_cast<int>(after.size()) - 1};
  std::vector<bool> seen(after.size());
  while (!path.empty()) {
    std::vector<int>& untried = before[path.back()];
    if (untried.empty()) {
      order.push_back(path.back());
      path.pop_back();
      continue;
    }
    if (!seen[untried.back()]) path.push_back(untried.back());
    seen[untried.back()] = true;
    untried.pop_back();
  }
  return order;
}

}  // namespace

void find_joins(std::vector<Instruction>& code) {
  constexpr int kUnknown = -1;
  const Graph after = successors(code);
  const std::vector<int> order = finishing_order(after);
  std::vector<int> finished(after.size()), join(after.size(), kUnknown);
  for (size_t i = 0; i < order.size(); ++i) finished[order[i]] = i;
  join.back() = code.size();

  const auto common = [&](int a, int b) {
    while (a != b) {
      int& deeper = finished[a] < finished[b] ? a : b;
      deeper = join[deeper];
    }
    return a;
  };
  for (bool changed = true; changed;) {
    changed = false;
    for (auto at = order.rbegin() + 1; at != order.rend(); ++at) {
      int meeting = kUnknown;
      for (const int next : after[*at]) {
        if (join[next] != kUnknown) meeting = meeting == kUnknown ? next : common(meeting, next);
      }
      changed |= meeting != join[*at];
      join[*at] = meeting;
    }
  }
  for (size_t at = 0; at < code.size(); ++at) code[at].join = join[at];
}

}  // namespace emulator
