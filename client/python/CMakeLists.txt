# Assembles an importable package in <build>/python/tensorlend.
set(package ${PROJECT_BINARY_DIR}/python/tensorlend)

nanobind_add_module(tensorlend_core STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
  NB_DOMAIN tensorlend
  bind_client.cc bind_files.cc bind_models.cc bind_tensor.cc buffers.cc capsules.cc
  conversions.cc interpreter.cc module.cc write_fault.cc)
set_target_properties(tensorlend_core PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
target_compile_definitions(tensorlend_core PRIVATE TENSORLEND_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorlend_core PRIVATE tensorlend_client tensorlend_files)

# Other extensions bring protobufs of their own: keep ours out of their way.
target_link_options(tensorlend_core PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
get_target_property(protobuf_type protobuf::libprotobuf TYPE)
if(protobuf_type STREQUAL "SHARED_LIBRARY")
  # The copy finds its own dependencies through our RPATH, which a RUNPATH would not allow.
  target_link_options(tensorlend_core PRIVATE
    "LINKER:--disable-new-dtags,-rpath,$ORIGIN/lib")
  add_custom_command(TARGET tensorlend_core POST_BUILD VERBATIM
    COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/tools/isolate_library.py
      $<TARGET_FILE:protobuf::libprotobuf>
      ${package}/lib/$<TARGET_SONAME_FILE_NAME:protobuf::libprotobuf>)
endif()

file(MAKE_DIRECTORY ${package}/bin)
file(GLOB sources CONFIGURE_DEPENDS tensorlend/*.py tensorlend/*.pyi tensorlend/py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/tensorlend-daemon
  ${package}/bin/tensorlend-daemon SYMBOLIC)

add_custom_target(tensorlend_python ALL)
add_dependencies(tensorlend_python tensorlend_core tensorlend_daemon)
