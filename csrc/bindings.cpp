// Fills a kernel's Args from a dict, by the names of its fields (see core/entry.h).
//
// A tensor is any object with `data_ptr()` and `dtype`, so nothing here links to torch. A View is a
// tensor and its three strides. An enumerator goes by its name: "sort_backward" is kSortBackward,
// and torch.bfloat16 is kBFloat16. A C array is a sequence. What is left out or None is zero.
#include <pybind11/pybind11.h>

#include <cstring>
#include <memory>

#include "backends.h"

namespace py = pybind11;

namespace oc {
namespace {

// A small CPU call finds its scratch here, and so saves an allocation and a second call.
struct alignas(64) SmallScratch {
  char bytes[1 << 20];
};

SmallScratch* this_threads_scratch() {
  thread_local const std::unique_ptr<SmallScratch> scratch(new SmallScratch);
  return scratch.get();
}

// Maps each name in "a, b, outer.c" to its place in the list.
py::dict number_names(const char* list, py::str (*spell)(std::string)) {
  py::dict places;
  for (py::handle name : py::str(list).attr("replace")(",", " ").attr("split")()) {
    const size_t place = places.size();
    places[spell(name.cast<std::string>())] = place;
  }
  return places;
}

py::str last_part(std::string name) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_InternFromString(name.c_str() + (name.rfind('.') + 1)));
}

py::str letters(std::string name) {
  return last_part(name).attr("replace")("_", "").attr("lower")();
}

class Enumerators {
 public:
  explicit Enumerators(const char* list)
      : list_(list),
        by_letters_(number_names(list, [](std::string name) { return letters(name.substr(1)); })) {}

  int operator[](py::handle value) const {
    if (PyObject* known = PyDict_GetItem(seen_.ptr(), value.ptr())) return PyLong_AsLong(known);
    const std::string name = py::str(value);
    if (!by_letters_.contains(letters(name))) throw py::value_error(name + " is none of " + list_);
    seen_[value] = by_letters_[letters(name)];
    return (*this)[value];
  }

 private:
  const char* list_;
  py::dict by_letters_, seen_;
};

// A kernel as a Python function.
class Caller {
 public:
  explicit Caller(const Kernel* kernel)
      : kernel_(kernel),
        fields_(kernel->fields()),
        places_(number_names(fields_.names, last_part)) {
    for (size_t i = 0; i < places_.size(); ++i) {
      const char* const list = fields_.each[i].enumerators;
      enums_.emplace_back(list ? list : "");
    }
  }

  // Returns 0 if the kernel ran, or else the bytes of scratch that it needs.
  size_t operator()(const py::dict& given, int threads, int device, uintptr_t stream,
                    uintptr_t scratch, size_t scratch_bytes) const {
    alignas(16) char args[kMaxArgsBytes] = {};
    for (const auto [name, value] : given) {
      PyObject* const place = PyDict_GetItem(places_.ptr(), name.ptr());
      if (!place) {
        throw py::type_error(std::string(py::str(name)) + " is none of " + fields_.names);
      }
      if (!value.is_none()) fill(args, PyLong_AsLong(place), value);
    }

    Launch launch{threads, device, reinterpret_cast<void*>(stream),
                  reinterpret_cast<void*>(scratch), scratch_bytes};
    if (threads && !scratch) {
      launch.scratch = this_threads_scratch(), launch.scratch_bytes = sizeof(SmallScratch);
    }
    const py::gil_scoped_release unlocked;
    const size_t needed = kernel_->run(args, launch);
    return needed > launch.scratch_bytes ? needed : 0;
  }

 private:
  void fill(char* args, size_t place, py::handle value) const {
    const Field field = fields_.each[place];
    if (!field.count) return fill_item(args, place, value);
    size_t filled = 0;
    for (py::handle item : value) {
      if (filled == field.count) throw py::value_error("a sequence is longer than its field");
      if (!item.is_none()) fill_item(args + filled * field.pitch, place, item);
      ++filled;
    }
  }

  void fill_item(char* args, size_t place, py::handle value) const {
    const Field field = fields_.each[place];
    const auto set = [&](auto typed) { memcpy(args + field.offset, &typed, sizeof typed); };
    switch (field.type) {
      case FieldType::kBool:
        return set(value.cast<bool>());
      case FieldType::kInt:
        return set(value.cast<int>());
      case FieldType::kInt64:
        return set(value.cast<int64_t>());
      case FieldType::kDouble:
        return set(value.cast<double>());
      case FieldType::kEnum:
        return set(enums_[place][value]);
      case FieldType::kArray:
        return set(array(value));
      case FieldType::kView:
        const auto [tensor, outer, along, inner] =
            value.cast<std::tuple<py::handle, int64_t, int64_t, int64_t>>();
        return set(View{array(tensor), outer, along, inner});
    }
  }

  Array array(py::handle tensor) const {
    const auto address =
        py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr_.ptr()));
    if (!address) throw py::error_already_set();
    void* const data = reinterpret_cast<void*>(address.cast<uintptr_t>());
    if (!data) throw py::value_error("a tensor has no memory behind it; its storage was freed");
    return {data, static_cast<DType>(dtypes_[py::getattr(tensor, dtype_)])};
  }

  const Kernel* kernel_;
  Fields fields_;
  py::dict places_;
  std::vector<Enumerators> enums_;
  Enumerators dtypes_{enumerators(DType{})};
  py::str data_ptr_ = last_part("data_ptr"), dtype_ = last_part("dtype");
};

// An object with a function for each kernel.
py::object bind(const Kernels& kernels) {
  py::object bound = py::module_::import("types").attr("SimpleNamespace")();
  for (const Kernel* kernel : kernels) bound.attr(kernel->name) = py::cpp_function(Caller(kernel));
  return bound;
}

}  // namespace
}  // namespace oc

PYBIND11_MODULE(_native, module) {
  module.def("cpu_backends", [] {
    py::list named;
    for (const auto& [name, kernels] : oc::cpu_backends()) {
      named.append(py::make_tuple(name, oc::bind(kernels)));
    }
    return named;
  });
  module.def("cuda_kernels", [] { return oc::bind(oc::cuda_kernels()); });
  module.def("cuda_problem", oc::cuda_problem);
}
