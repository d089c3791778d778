function(lowtide_tests name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE lowtide_model lowtide_cuda_headers GTest::gmock_main Threads::Threads)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  # The other files start no thread.
  lowtide_tests(lowtide_core_tests misuse_test.cpp platforms_test.cpp streams_test.cpp threads_test.cpp)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
list(REMOVE_ITEM sources hit_test.cpp soak_test.cpp)
lowtide_tests(lowtide_core_tests ${sources})

# These watch the heap, which a sanitizer replaces.
if(NOT LOWTIDE_SANITIZED)
  lowtide_tests(lowtide_hit_tests hit_test.cpp)
  lowtide_tests(lowtide_soak_tests soak_test.cpp)
endif()
