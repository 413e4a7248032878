# Adds the CUDA backend if there is a working nvcc of 11.8 or later. No GPU is needed.
if(CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
  set(architectures_asked ON)
endif()

include(cmake/architectures.cmake)
find_gpus(visible)
if(OC_HOST_ONLY AND NOT visible)
  message(STATUS "No GPU here: building without CUDA")
  return()
endif()

include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # look again: nvcc may be new since the last build
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known ERROR_QUIET)
endif()
# sm_90 came with 11.8, as did the launch call that the kernels use.
if(NOT known MATCHES "compute_90")
  message(STATUS "No working nvcc of 11.8 or later: building without CUDA")
  return()
endif()

if(NOT architectures_asked)
  choose_architectures(CMAKE_CUDA_ARCHITECTURES "${known}" "${visible}")
endif()

enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
add_backend(cuda ${cuda_sources})
target_compile_definitions(_native PRIVATE OC_WITH_CUDA)
# A static runtime, so that the module imports on a machine with no CUDA libraries.
set_target_properties(_native PROPERTIES CUDA_RUNTIME_LIBRARY Static)
if(OC_WERROR)
  target_compile_options(cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
