add_executable(ort_reader ort_reader.cc)
target_link_libraries(ort_reader PRIVATE tensorlend::ort)
