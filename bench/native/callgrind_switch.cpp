// Lets Python tell callgrind which part of a process to count.
#include <valgrind/callgrind.h>

extern "C" [[gnu::visibility("default")]] void start_counting() { CALLGRIND_START_INSTRUMENTATION; }

extern "C" [[gnu::visibility("default")]] void write_count() { CALLGRIND_DUMP_STATS; }
