// Running without the GIL: signals, and threads that outlive the interpreter.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>

#include "core/interrupt.h"
#include "core/thread_id.h"

namespace latentops::python {

// Once Python is exiting, a daemon thread that asks for the GIL is ended by pthread_exit. That
// unwinds its stack like an exception of no C++ type: destructors would release Python objects
// without the GIL, and the first noexcept frame would abort the process. So such a thread sleeps
// here for good, as Python itself does from 3.14. Put this around whatever may give up the GIL.
template <class Body>
auto parking_at_exit(const Body& body) {
  try {
    return body();
  } catch (...) {
    while (std::current_exception() == nullptr) pause();
    throw;
  }
}

template <class Body>
auto without_gil(const Body& body) {
  struct Released {
    ~Released() {  // NOLINT(bugprone-exception-escape): only pthread_exit unwinds, and is parked
      parking_at_exit([&] { PyEval_RestoreThread(state); });
    }
    PyThreadState* state = PyEval_SaveThread();
  } const released;
  return body();
}

// For an Interruptible. If a handler raises, as Ctrl-C's does, its exception stays set in Python.
inline bool has_signal_handler_raised() {
  if (thread_id() != getpid()) return false;  // Python runs handlers only on the main thread.
  const nanobind::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

}  // namespace latentops::python
