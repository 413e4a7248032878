# Which GPUs to build for. In CMake's notation 90-real is machine code, 90-virtual is PTX, which a
# driver can compile for any later GPU, and 90 is both.
set(oldest_architecture 75)
# Code for 80 also runs on 86 and 89, and so on within each generation.
set(common_architectures 75 80 90 100 110 120)
set(development_architecture 90)
# The names that torch reads. One that holds another comes before it.
set(named_architectures "Turing=7.5" "Ampere+Tegra=8.7" "Ampere=8.0 8.6" "Ada=8.9" "Hopper=9.0"
                        "Blackwell+Tegra=11.0" "Blackwell=10.0 12.0")

# The compute capabilities of the visible GPUs. A failing nvidia-smi prints other numbers.
function(find_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE printed RESULT_VARIABLE status ERROR_QUIET)
  if(NOT status EQUAL 0)
    set(printed "")
  endif()
  set(${result} "${printed}" PARENT_SCOPE)
endfunction()

# Reads a list such as "8.0;9.0a 12.0+PTX", and leaves out what the kernels or nvcc cannot serve.
# A GPU that is newer than nvcc gets PTX.
function(parse_architectures result known text)
  string(REGEX MATCHALL "[0-9]+" supported "${known}")
  list(SORT supported COMPARE NATURAL)
  list(GET supported -1 newest)
  string(REGEX MATCHALL "[0-9]+\\.[0-9][a-z]?(\\+PTX)?" entries "${text}")
  set(chosen "")
  foreach(entry IN LISTS entries)
    string(REGEX REPLACE "[^0-9]" "" number "${entry}")
    if(number GREATER newest)
      list(APPEND chosen ${newest}-virtual)
    elseif(number LESS oldest_architecture)
      message(STATUS "Leaving out sm_${number}, which is too old for the kernels")
    elseif(NOT number IN_LIST supported)
      list(APPEND chosen ${oldest_architecture}-virtual)
    elseif(entry MATCHES "PTX")
      list(APPEND chosen ${number})
    else()
      list(APPEND chosen ${number}-real)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()

# Those of TORCH_CUDA_ARCH_LIST, else the visible GPUs, else the common ones that nvcc knows.
# `known` is what nvcc lists, and `visible` what find_gpus does.
function(choose_architectures result known visible)
  set(asked "$ENV{TORCH_CUDA_ARCH_LIST}")
  foreach(name IN LISTS named_architectures)
    string(REPLACE "=" ";" pair "${name}+PTX")
    string(REPLACE ${pair} asked "${asked}")
  endforeach()
  parse_architectures(chosen "${known}" "${asked}")
  if(NOT chosen)
    string(REGEX REPLACE "\\.[0-9]" "\\0+PTX" visible "${visible}")
    parse_architectures(chosen "${known}" "${visible}")
  endif()
  if(NOT chosen AND OC_DEVELOP)
    set(chosen ${development_architecture})
  elseif(NOT chosen)
    foreach(number IN LISTS common_architectures)
      if(known MATCHES "compute_${number}")
        list(APPEND chosen ${number}-real)
        set(newest ${number})
      endif()
    endforeach()
    list(APPEND chosen ${newest}-virtual)
  endif()
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()
