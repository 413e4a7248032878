# Builds the CUDA sources, unchanged, as C++ against the emulator's cuda_runtime.h.
include_directories(tests/emulator/include)
add_library(emulator OBJECT tests/emulator/emulator.cpp)
target_compile_options(emulator PRIVATE -fcf-protection=none)

set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
add_backend(cuda ${cuda_sources})
target_compile_options(cuda PRIVATE -O1)
target_compile_definitions(_native PRIVATE OC_WITH_CUDA)
target_link_libraries(_native PRIVATE emulator)

add_executable(faults tests/emulator/faults.cpp)
target_link_libraries(faults PRIVATE emulator)
