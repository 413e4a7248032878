// pybind11 and nothing else. Tensors arrive as tuples of plain integers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "backends.h"

namespace py = pybind11;

// A RowKernel arrives as its number.
template <>
struct py::detail::type_caster<oc::RowKernel> {
  PYBIND11_TYPE_CASTER(oc::RowKernel, const_name("int"));

  bool load(handle source, bool) {
    value = static_cast<oc::RowKernel>(source.cast<int>());
    return true;
  }
};

namespace {

using PyArray = std::optional<std::tuple<uintptr_t, int>>;
using PyView = std::optional<std::tuple<uintptr_t, int, int64_t, int64_t, int64_t>>;
using PyFormula = std::tuple<bool, bool, bool>;

template <class Number>
Number from_python(Number number) {
  return number;
}

oc::Array from_python(const PyArray& array) {
  if (!array) return {};
  const auto [data, dtype] = *array;
  if (!data) throw py::value_error("a tensor has no memory behind it; its storage was freed");
  return {reinterpret_cast<void*>(data), static_cast<oc::DType>(dtype)};
}

oc::View from_python(const PyView& view) {
  if (!view) return {};
  const auto [data, dtype, outer, along, inner] = *view;
  return {from_python(PyArray({data, dtype})), outer, along, inner};
}

oc::Formula from_python(const PyFormula& formula) {
  const auto [square, softplus, bottom] = formula;
  return {square, softplus, bottom};
}

// A small CPU call finds its scratch here, and so saves an allocation and a second call.
constexpr size_t kStackScratch = 96 << 10;

// Binds an entry point as a method that takes the fields of a Launch, then those of its Args. It
// returns 0 if it ran, or else the scratch that it needs.
template <class... Fields, class Args>
void bind(py::class_<oc::Kernels>& kernels, const char* name,
          size_t (*oc::Kernels::*entry)(const Args&, const oc::Launch&)) {
  const auto call = [entry](const oc::Kernels& self, int threads, int device, uintptr_t stream,
                            uintptr_t scratch, size_t bytes, Fields... fields) {
    alignas(64) char on_stack[kStackScratch];
    oc::Launch launch{threads, device, reinterpret_cast<void*>(stream),
                      reinterpret_cast<void*>(scratch), bytes};
    if (threads && !scratch) launch.scratch = on_stack, launch.scratch_bytes = kStackScratch;
    const size_t needed = (self.*entry)(Args{from_python(fields)...}, launch);
    return needed > launch.scratch_bytes ? needed : 0;
  };
  kernels.def(name, call, py::call_guard<py::gil_scoped_release>());
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using A = PyArray;
  using V = PyView;
  py::class_<oc::Kernels> kernels(module, "Kernels", py::module_local());
  bind<oc::RowKernel, int64_t, int64_t, int, bool, bool, PyFormula, V, V, V, V, V, V>(
      kernels, "rows", &oc::Kernels::rows);
  bind<int64_t, int, int, A, A>(kernels, "top", &oc::Kernels::top);
  bind<int64_t, int, int, A, A, A, A, A, A, A, A, A, A>(kernels, "tail", &oc::Kernels::tail);
  bind<int64_t, int64_t, int, int, int, double, A, A, A, A, A, A>(kernels, "lookup",
                                                                  &oc::Kernels::lookup);
  bind<int64_t, int, int, int, bool, A, A, A, A, A, A, A, A, A, A, A>(kernels, "integrate",
                                                                      &oc::Kernels::integrate);
  module.def("cpu_backends", oc::cpu_backends);
  module.def("cuda_kernels", oc::cuda_kernels);
  module.def("cuda_problem", oc::cuda_problem);
}
