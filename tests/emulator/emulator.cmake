# A second module: the package's own CUDA objects, with the emulator as their runtime.
set(folder ${CMAKE_SOURCE_DIR}/build/emulator)
if(NOT TARGET cuda)
  add_custom_target(emulator COMMAND ${CMAKE_COMMAND} -E rm -rf ${folder})
  return()
endif()

# The emulator reads the PTX out of the objects.
target_compile_options(cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--no-compress>")

file(GLOB interpreter_sources CONFIGURE_DEPENDS tests/emulator/*.cpp)
add_library(interpreter OBJECT EXCLUDE_FROM_ALL ${interpreter_sources})
target_include_directories(interpreter SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(interpreter PRIVATE -O2 -ftree-vectorize -fwrapv -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_options(interpreter PRIVATE -march=native)
endif()

Python_add_library(emulator MODULE WITH_SOABI csrc/backends.cpp)
target_compile_definitions(emulator PRIVATE OC_WITH_CUDA)
target_link_libraries(emulator PRIVATE bindings cuda interpreter)
set_target_properties(emulator PROPERTIES OUTPUT_NAME _native
                      LIBRARY_OUTPUT_DIRECTORY ${folder} CUDA_RUNTIME_LIBRARY None EXCLUDE_FROM_ALL ON)
