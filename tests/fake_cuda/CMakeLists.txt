# A stand-in for the CUDA driver. Put ${PROJECT_BINARY_DIR}/fake_cuda on
# LD_LIBRARY_PATH to use it; hooks.h describes its controls.
add_library(fake_cuda SHARED
  address_space.cc allocation.cc call.cc capture.cc context.cc copy.cc device.cc
  errors.cc event.cc hooks.cc host_memory.cc interpreter.cc memory.cc module.cc
  ptx.cc stream.cc virtual_memory.cc)
target_include_directories(fake_cuda PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(fake_cuda PUBLIC CUDA::cuda_headers PRIVATE Threads::Threads)
# cuda.h gives its functions no visibility, so exports.map chooses what is seen.
# Stream threads never stop, so dlclose must leave the code in place.
target_link_options(fake_cuda PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  LINKER:-z,nodelete LINKER:--no-undefined)
set_target_properties(fake_cuda PROPERTIES
  OUTPUT_NAME cuda
  SUFFIX .so.1
  CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_cuda
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_executable(fake_cuda_tests
  driver_test.cc kernel_test.cc memory_test.cc stream_test.cc testing.cc)
target_link_libraries(fake_cuda_tests
  PRIVATE fake_cuda GTest::gtest_main Threads::Threads ${CMAKE_DL_LIBS})
# DT_RPATH outranks LD_LIBRARY_PATH, which may lead to a real driver.
target_link_options(fake_cuda_tests PRIVATE LINKER:--disable-new-dtags)
add_test(NAME fake_cuda_tests COMMAND fake_cuda_tests)
