file(GLOB sources CONFIGURE_DEPENDS *.cc)
if(TENSORLEND_SANITIZE)
  add_executable(tensorlend_fuzz ${sources})
  target_link_options(tensorlend_fuzz PRIVATE -fsanitize=fuzzer)
else()
  add_library(tensorlend_fuzz OBJECT EXCLUDE_FROM_ALL ${sources}) # For the linter.
endif()
find_package(ZLIB REQUIRED)
target_link_libraries(tensorlend_fuzz
  PRIVATE tensorlend_server tensorlend::files absl::log_initialize ZLIB::ZLIB)
