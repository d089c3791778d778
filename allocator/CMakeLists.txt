# The layers, lowest first. Each includes only those before it.
add_library(lowtide SHARED
  base/log.cpp
  base/text.cpp
  driver/events.cpp
  driver/gpu.cpp
  driver/library.cpp
  driver/memory.cpp
  backing/chunk_map.cpp
  backing/probe.cpp
  streams/deferred_frees.cpp
  streams/fences.cpp
  placement/layout.cpp
  placement/search.cpp
  policy/options.cpp
  policy/quantity.cpp
  policy/trim_habit.cpp
  policy/watermark.cpp
  accounting/label_stack.cpp
  accounting/ledger.cpp
  accounting/owners.cpp
  accounting/survey.cpp
  accounting/verdict.cpp
  device/device.cpp
  device/device_pools.cpp
  device/device_release.cpp
  device/device_views.cpp
  device/expandable_arena.cpp
  device/fixed_arena.cpp
  device/miss.cpp
  device/pool.cpp
  bridge/books.cpp
  bridge/explain.cpp
  bridge/idle_release.cpp
  bridge/json.cpp
  bridge/process.cpp
  bridge/public_api.cpp
  bridge/python_api.cpp
  bridge/python_books.cpp
  bridge/python_prices.cpp
  bridge/python_replay.cpp
)
add_subdirectory(sharing)
add_library(Lowtide::lowtide ALIAS lowtide)
target_compile_features(lowtide PUBLIC cxx_std_20)
target_include_directories(lowtide PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
  $<INSTALL_INTERFACE:include>
)
target_link_libraries(lowtide PRIVATE $<BUILD_INTERFACE:lowtide_cuda_headers> Threads::Threads ${CMAKE_DL_LIBS})
# Calls within the library stay direct, which the hit path needs.
target_compile_options(lowtide PRIVATE -fno-semantic-interposition -Wno-missing-field-initializers)
target_link_options(lowtide PRIVATE -Wl,-Bsymbolic-functions)
