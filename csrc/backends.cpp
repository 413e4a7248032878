#include "backends.h"

namespace oc {
namespace {

Kernels& enlisted() {
  static Kernels all;
  return all;
}

Kernels kernels_of(const std::string& backend) {
  Kernels found;
  for (const Kernel* kernel : enlisted()) {
    if (kernel->backend == backend) found.push_back(kernel);
  }
  return found;
}

}  // namespace

bool enlist(const Kernel* kernel) {
  enlisted().push_back(kernel);
  return true;
}

Kernels cuda_kernels() { return kernels_of("cuda"); }

#ifdef OC_WITH_CUDA
namespace cuda {
const char* problem(int device);
}
std::string cuda_problem(int device) { return cuda::problem(device); }
#else
std::string cuda_problem(int) { return "the package was built without CUDA"; }
#endif

std::vector<std::pair<std::string, Kernels>> cpu_backends() {
  std::vector<std::pair<std::string, Kernels>> found;
  // A build may have left any of them out.
  auto add_if_built = [&](const char* name, const char* target) {
    if (Kernels kernels = kernels_of(target); !kernels.empty()) found.emplace_back(name, kernels);
  };
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    add_if_built("cpu-avx512", "avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    add_if_built("cpu-avx2", "avx2");
  }
#endif
  add_if_built("cpu", "baseline");
  return found;
}

}  // namespace oc
