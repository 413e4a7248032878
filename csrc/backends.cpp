#include "backends.h"

namespace oc {

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace baseline {
extern const Kernels kKernels;
}

namespace cuda {
extern const Kernels kKernels;
const char* problem(int device);
}  // namespace cuda

#ifdef OC_WITH_CUDA
std::optional<Kernels> cuda_kernels() { return cuda::kKernels; }
std::string cuda_problem(int device) { return cuda::problem(device); }
#else
std::optional<Kernels> cuda_kernels() { return std::nullopt; }
std::string cuda_problem(int) { return "the package was built without CUDA"; }
#endif

std::vector<std::pair<std::string, Kernels>> cpu_backends() {
  std::vector<std::pair<std::string, Kernels>> found;
#ifdef OC_WITH_AVX
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    found.emplace_back("cpu-avx512", avx512::kKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.emplace_back("cpu-avx2", avx2::kKernels);
  }
#endif
#ifdef OC_WITH_CPU
  found.emplace_back("cpu", baseline::kKernels);
#endif
  return found;
}

}  // namespace oc
