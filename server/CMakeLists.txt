add_library(tensorlend_server STATIC
  allocator.cc call_log.cc caller.cc daemon.cc division_guard.cc event_loop.cc free_list.cc
  grpc_call.cc grpc_channels.cc grpc_front_end.cc grpc_interceptors.cc grpc_requests.cc
  grpc_server.cc handlers.cc holds.cc job_handlers.cc jobs.cc listener.cc local_calls.cc
  local_connection.cc local_front_end.cc lookups.cc memory_budget.cc metrics.cc models.cc
  payload.cc pool.cc preload.cc quotas.cc runtime.cc session_handlers.cc sessions.cc
  socket_claim.cc store.cc tcp_access.cc traffic.cc usage.cc
  channels/channel.cc channels/channels.cc channels/letter.cc channels/local_requests.cc
  channels/outlet.cc channels/proxies.cc channels/proxies_receive.cc channels/proxy.cc
  channels/proxy_receiver.cc channels/stock_handler.cc channels/waits.cc
  peers/allow_list.cc peers/peer_access.cc peers/peer_call.cc peers/peer_handlers.cc
  peers/peers.cc peers/pull.cc peers/replicas.cc)
target_link_libraries(tensorlend_server
  PUBLIC tensorlend_common_ort absl::random_random absl::synchronization
  # Whole, since only reflection needs the service's descriptor.
  PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,tensorlend_grpc> gRPC::grpc++_reflection
    tensorlend_dial OpenSSL::SSL prometheus-cpp::pull ${CMAKE_DL_LIBS})

add_executable(tensorlend_daemon main.cc)
set_target_properties(tensorlend_daemon PROPERTIES OUTPUT_NAME tensorlend-daemon)
target_link_libraries(tensorlend_daemon PRIVATE tensorlend_server absl::log_initialize CLI11::CLI11)
