add_library(lowtide_model STATIC model.cpp model_checks.cpp model_pools.cpp model_steps.cpp)
target_include_directories(lowtide_model PUBLIC ..)
# Linked to the simulator, a test finds it when the core opens libcuda.so.1.
target_link_libraries(lowtide_model PUBLIC lowtide lowtide_simulator)
target_compile_options(lowtide_model PUBLIC -Wno-missing-field-initializers)
