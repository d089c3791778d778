add_executable(lowtide_core_tests
  accounting_test.cpp
  device_test.cpp
  fault_test.cpp
  layout_test.cpp
  model.cpp
  model_test.cpp
  options_test.cpp
  pools_test.cpp
  public_api_test.cpp
  streams_test.cpp
  watermark_test.cpp
)
# It replaces operator new, so it is a program of its own.
add_executable(lowtide_hit_tests hit_test.cpp)

foreach(tests lowtide_core_tests lowtide_hit_tests)
  # Linked to the simulator, a test finds it when the core opens libcuda.so.1.
  target_link_libraries(${tests} PRIVATE lowtide lowtide_simulator GTest::gtest_main Threads::Threads)
  target_compile_options(${tests} PRIVATE -Wno-missing-field-initializers)
  gtest_discover_tests(${tests} DISCOVERY_MODE PRE_TEST)
endforeach()
