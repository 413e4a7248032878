# Adds the CUDA backend if there is a working nvcc. No GPU is needed.

# Architectures: those asked for, else those of the visible GPUs, else sm_75 with PTX, which the
# driver compiles for any later GPU.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" visible "${listed}")
  list(TRANSFORM visible REPLACE "\\." "")
  list(FILTER visible INCLUDE REGEX "^(75|[89].|1..)$")
  list(REMOVE_DUPLICATES visible)
  set(CMAKE_CUDA_ARCHITECTURES ${visible})
  if(NOT visible)
    set(CMAKE_CUDA_ARCHITECTURES 75)
  endif()
endif()

include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # look again: nvcc may be new since the last build
  check_language(CUDA)
endif()
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No working nvcc: building without CUDA")
  return()
endif()

enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_backend(cuda ${cuda_sources})
target_compile_definitions(_native PRIVATE OC_WITH_CUDA)
# A static runtime, so that the module imports on a machine with no CUDA libraries.
set_target_properties(_native PROPERTIES CUDA_RUNTIME_LIBRARY Static)
if(OC_WERROR)
  target_compile_options(cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
