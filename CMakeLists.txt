# Builds order_calib._native. setup.py drives this file; see docs/contributing.md for the options.
cmake_minimum_required(VERSION 3.24)
project(order_calib LANGUAGES CXX)

option(OC_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(OC_DEVELOP "Build for one GPU architecture, and add the target `emulator`" OFF)
option(OC_HOST_ONLY "Build only the fastest CPU kernels that run here, and CUDA only for a GPU here" OFF)
option(OC_WHEEL "Build for other machines, as `make wheel` does" OFF)
option(OC_WERROR "Treat warnings as errors" OFF)
option(OC_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(OC_PYBIND11 "" CACHE PATH "The folder that holds pybind11/pybind11.h")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP COMPONENTS CXX)

include_directories(csrc)
# -fno-trapping-math lets selects vectorise and changes no result.
set(host_flags -Wall -Wextra -Wno-psabi -fno-trapping-math -fno-strict-aliasing -fopenmp-simd)
if(OC_WERROR)
  list(APPEND host_flags -Werror)
endif()
if(OC_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND host_flags ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")

add_library(bindings OBJECT csrc/bindings.cpp)
target_include_directories(bindings SYSTEM PRIVATE ${OC_PYBIND11} ${Python_INCLUDE_DIRS})
Python_add_library(_native MODULE WITH_SOABI csrc/backends.cpp)
target_link_libraries(_native PRIVATE bindings)
if(NOT APPLE)
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()
if(OC_WHEEL)
  # The oldest systems that a wheel serves have an older libstdc++ than the compiler's.
  target_link_options(_native PRIVATE -static-libstdc++)
  # Modules of one compiler type share pybind11's state, and torch's has another libstdc++.
  target_compile_definitions(bindings PRIVATE PYBIND11_COMPILER_TYPE="order_calib")
  # conda's compiler names its own folder as the place to look for libraries.
  add_custom_command(TARGET _native POST_BUILD COMMAND patchelf --remove-rpath $<TARGET_FILE:_native>)
endif()

# Compiles a backend's sources into the namespace oc::<name>.
function(add_backend name)
  add_library(${name} OBJECT ${ARGN})
  target_compile_definitions(${name} PRIVATE OC_TARGET=${name})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

include(cmake/cpu.cmake)
if(OC_CUDA)
  include(cmake/cuda.cmake)
endif()
if(OC_DEVELOP)
  include(tests/emulator/emulator.cmake)
endif()
