// For libraries that hold nothing but a name and a dependency.
typedef int lowtide_sim_nothing;
