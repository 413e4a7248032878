# Builds order_calib._native. setup.py drives this file; see docs/contributing.md for the options.
cmake_minimum_required(VERSION 3.24)
project(order_calib LANGUAGES CXX)

option(OC_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(OC_EMULATOR "For tests: build only the CUDA sources, with the host compiler" OFF)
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

Python_add_library(_native MODULE WITH_SOABI csrc/bindings.cpp csrc/backends.cpp)
target_include_directories(_native SYSTEM PRIVATE ${OC_PYBIND11})
if(NOT APPLE)
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()

# Compiles a backend's sources into the namespace oc::<name>.
function(add_backend name)
  add_library(${name} OBJECT ${ARGN})
  target_compile_definitions(${name} PRIVATE OC_TARGET=${name})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

function(add_cpu_backend name)
  file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
  add_backend(${name} ${sources})
  target_compile_options(${name} PRIVATE ${ARGN})
  # On macOS a second OpenMP runtime beside torch's aborts the process.
  if(OpenMP_CXX_FOUND AND NOT APPLE)
    target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
endfunction()

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
if(OC_EMULATOR)
  include(tests/emulator/emulator.cmake)
  return()
endif()

add_cpu_backend(baseline)
target_compile_definitions(_native PRIVATE OC_WITH_CPU)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_cpu_backend(avx2 -mavx2 -mfma)
  add_cpu_backend(avx512 -mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  target_compile_definitions(_native PRIVATE OC_WITH_AVX)
endif()

if(OC_CUDA)
  include(cmake/cuda.cmake)
endif()
