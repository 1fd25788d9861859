add_library(tensorlend_client STATIC
  channels/attachment.cc channels/channel.cc channels/inbound.cc channels/local_endpoints.cc
  channels/outbound.cc channels/port.cc channels/requester.cc channels/source.cc
  channels/stock.cc channels/waiting.cc
  brief_mutex.cc bundle.cc client.cc connection.cc describe.cc fetch.cc fork_lock.cc lease.cc
  link.cc placement.cc publish.cc reaper.cc segment.cc tensor.cc tensor_copy.cc
  wire.cc wire_courier.cc wire_fork.cc)
add_library(tensorlend::client ALIAS tensorlend_client)
target_include_directories(tensorlend_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tensorlend_client PUBLIC tensorlend_common)

add_library(tensorlend_ort STATIC ort.cc models/models.cc models/run_session.cc)
add_library(tensorlend::ort ALIAS tensorlend_ort)
target_link_libraries(tensorlend_ort PUBLIC tensorlend_client tensorlend_common_ort
  PRIVATE absl::synchronization)

add_subdirectory(files)
add_subdirectory(remote)
add_subdirectory(cli)

if(TENSORLEND_PYTHON)
  add_subdirectory(python)
endif()
