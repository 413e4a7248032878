// How a kernel makes itself known to Python. Its source file ends with
//
//   OC_KERNEL(top, TopArgs, run_top);
//
// and `backend.launch("top", device, rows=..., x=...)` then fills a TopArgs by name and runs it.
//
// An OC_QUESTION runs nothing. Its function gives Python a number that a backend alone knows, such
// as whether it has a kernel for some size. See `ask` in order_calib/runtime/backends.py.
#pragma once

#include <type_traits>

#include "core/args.h"

namespace oc {

enum class FieldType { kBool, kInt, kInt64, kDouble, kEnum, kArray, kView };

struct Field {
  FieldType type;
  ptrdiff_t offset;
  const char* enumerators;
  size_t count = 0, pitch = 0;  // of the items, if the field is a C array
};

constexpr int kMaxFields = 48;
constexpr size_t kMaxArgsBytes = 1024;

// The fields of an Args struct. `names` is the text of its OC_FIELDS.
struct Fields {
  const char* names;
  Field each[kMaxFields];
};

struct Kernel {
  const char* backend;
  const char* name;
  Fields (*fields)();
  // Returns the bytes of scratch that it needs, and runs only if the launch brings that many.
  size_t (*run)(const void* args, const Launch&);
};

bool enlist(const Kernel* kernel);

// These are static, so that each instruction set keeps its own copy.
template <class T>
static Field describe(const void* args, const T& field) {
  const ptrdiff_t offset = reinterpret_cast<const char*>(&field) - static_cast<const char*>(args);
  if constexpr (std::is_enum_v<T>) {
    return {FieldType::kEnum, offset, enumerators(field)};
  } else {
    using std::is_same_v;
    constexpr FieldType kType = is_same_v<T, bool>      ? FieldType::kBool
                                : is_same_v<T, int>     ? FieldType::kInt
                                : is_same_v<T, int64_t> ? FieldType::kInt64
                                : is_same_v<T, double>  ? FieldType::kDouble
                                : is_same_v<T, Array>   ? FieldType::kArray
                                                        : FieldType::kView;
    static_assert(kType != FieldType::kView || is_same_v<T, View>, "no FieldType for this field");
    return {kType, offset, nullptr};
  }
}

template <class T, size_t kCount>
static Field describe(const void* args, const T (&items)[kCount]) {
  Field field = describe(args, items[0]);
  field.count = kCount, field.pitch = sizeof(T);
  return field;
}

template <class Args>
static Fields fields_of() {
  static_assert(std::is_trivial_v<Args> && sizeof(Args) <= kMaxArgsBytes);
  const Args args{};
  return args.list_fields([&](const char* names, const auto&... field) {
    return Fields{names, {describe(&args, field)...}};
  });
}

template <class Args, size_t (*kRun)(const Args&, const Launch&)>
static size_t run_with(const void* args, const Launch& launch) {
  return kRun(*static_cast<const Args*>(args), launch);
}

template <class Args, size_t (*kAnswer)(const Args&)>
static size_t answer_with(const Args& args, const Launch&) {
  return kAnswer(args);
}

}  // namespace oc

#define OC_QUOTE(text) #text
#define OC_NAME_OF(macro) OC_QUOTE(macro)

// The Kernel is constant data. At import only the call of enlist runs, on a processor that may lack
// this file's instruction set.
#define OC_KERNEL(name, Args, run)                                             \
  constexpr Kernel name##_entry{OC_NAME_OF(OC_TARGET), #name, fields_of<Args>, \
                                run_with<Args, run>};                          \
  [[maybe_unused]] const bool name##_enlisted = enlist(&name##_entry)

// Python brings a question no scratch, so the answer reaches it as the bytes that are needed.
#define OC_QUESTION(name, Args, answer) OC_KERNEL(ask_##name, Args, (answer_with<Args, answer>))
