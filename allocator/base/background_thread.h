#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>

namespace lowtide {

// Starts a thread that nobody waits for. It is born with every signal blocked: those are the program's.
template <class Body>
void start_background_thread(Body body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    std::thread(std::move(body)).detach();
  } catch (...) {
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    throw;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace lowtide
