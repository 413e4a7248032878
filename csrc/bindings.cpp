// pybind11 and nothing else. Tensors arrive as tuples of plain integers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "backends.h"

namespace py = pybind11;

namespace {

using PyView = std::optional<std::tuple<uintptr_t, int, int64_t, int64_t, int64_t>>;
using PyLaunch = std::tuple<int, int, uintptr_t, uintptr_t, size_t>;

oc::View to_view(const PyView& view) {
  if (!view) return {};
  const auto [data, dtype, outer, along, inner] = *view;
  if (!data) throw py::value_error("a tensor has no memory behind it; its storage was freed");
  return {reinterpret_cast<void*>(data), static_cast<oc::DType>(dtype), outer, along, inner};
}

oc::Launch to_launch(const PyLaunch& launch) {
  const auto [threads, device, stream, scratch, bytes] = launch;
  return {threads, device, reinterpret_cast<void*>(stream), reinterpret_cast<void*>(scratch),
          bytes};
}

size_t rows(const oc::Kernels& kernels, const PyLaunch& launch, int kernel, int64_t outer,
            int width, int64_t inner, bool classes_last, bool shared_m, bool square, bool softplus,
            bool bottom, const PyView& x, const PyView& m, const PyView& order, const PyView& grad,
            const PyView& out, const PyView& grad_m) {
  const oc::RowArgs args{static_cast<oc::RowKernel>(kernel),
                         outer,
                         inner,
                         width,
                         classes_last,
                         shared_m,
                         {square, softplus, bottom},
                         to_view(x),
                         to_view(m),
                         to_view(order),
                         to_view(grad),
                         to_view(out),
                         to_view(grad_m)};
  return kernels.rows(args, to_launch(launch));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<oc::Kernels>(module, "Kernels", py::module_local()).def("rows", rows, without_gil);
  module.def("cpu_backends", oc::cpu_backends);
  module.def("cuda_kernels", oc::cuda_kernels);
  module.def("cuda_problem", oc::cuda_problem);
}
