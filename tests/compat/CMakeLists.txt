# These programs were written against a release and are never edited. They see only public headers.
add_executable(released_kernels eddb1be/kernels.cc)
target_link_libraries(released_kernels PRIVATE normd::kernels)
add_test(NAME released_kernels COMMAND released_kernels)

if(NORMD_SERVICE)
  # tests/interop/test_compat.py runs it against a server.
  add_executable(released_client eddb1be/client.cc)
  target_link_libraries(released_client PRIVATE normd::client normd::kernels)
endif()
