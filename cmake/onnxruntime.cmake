# Defines tensorlend::onnxruntime, if it is found. ONNX Runtime's packages lay their headers out in
# different ways, and some have no usable CMake configuration.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime)
if(ONNXRUNTIME_INCLUDE_DIR AND ONNXRUNTIME_LIBRARY AND NOT TARGET tensorlend::onnxruntime)
  add_library(tensorlend::onnxruntime SHARED IMPORTED GLOBAL)
  set_target_properties(tensorlend::onnxruntime PROPERTIES
    IMPORTED_LOCATION ${ONNXRUNTIME_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${ONNXRUNTIME_INCLUDE_DIR})
endif()
