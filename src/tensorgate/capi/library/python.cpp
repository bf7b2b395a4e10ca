#include "python.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>

namespace python {

PyObject* server = nullptr;

namespace {

std::atomic<bool> is_loaded{false};
bool is_forked = false;  // the child has none of our threads, and perhaps a lock that one of them held
bool is_ours = false;    // false in a program that started Python itself

// Importing `signal` takes over SIGINT even when Python was told to install no handlers.
const char* const GIVE_BACK_SIGINT =
    "import signal\n"
    "if signal.getsignal(signal.SIGINT) is signal.default_int_handler:\n"
    "    signal.signal(signal.SIGINT, signal.SIG_DFL)\n";

// As the Python that built the library, whatever the environment says, and leaving the locale alone.
PyStatus initialize() {
    PyPreConfig early;
    PyPreConfig_InitIsolatedConfig(&early);
    early.isolated = 0;
    early.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&early);
    if (PyStatus_Exception(status)) return status;

    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    config.isolated = 0;  // which would hide packages installed with --user
    config.user_site_directory = 1;
    config.buffered_stdio = 0;
    status = PyConfig_SetBytesString(&config, &config.executable, PYTHON_EXECUTABLE);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (!PyStatus_Exception(status)) {
        PyRun_SimpleString(GIVE_BACK_SIGINT);
        PyEval_SaveThread();
    }
    return status;
}

// Python's main thread must never end, and is the only one that can install handlers. So it is one of our
// own, which then sleeps.
PyStatus initialize_on_main_thread() {
    // Extension modules look for Python's symbols globally, where a `dlopen` of us has not put them.
    Dl_info python;
    if (dladdr(reinterpret_cast<void*>(Py_IsInitialized), &python))
        dlopen(python.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);

    static PyStatus status;
    static sem_t done;
    sem_init(&done, 0, 0);
    std::thread([] {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        status = initialize();
        sem_post(&done);
        while (true) pause();
    }).detach();
    while (sem_wait(&done) != 0) continue;
    is_ours = !PyStatus_Exception(status);
    return status;
}

[[noreturn]] void fail_to_load(const std::string& why) {
    fail(Code::INTERNAL_ERROR, std::string("cannot load Tensorgate in ") + PYTHON_EXECUTABLE + ": " + why +
                                   "; if it was moved or upgraded, run `tensorgate capi build` again");
}

// Keeps a thread's Python state until the thread ends. Making one for each call costs more than the call.
struct Resident {
    Resident() { PyGILState_Ensure(); }
    ~Resident() {
        if (is_forked || !Py_IsInitialized()) return;
        PyGILState_STATE state = PyGILState_Ensure();
        PyGILState_Release(PyGILState_LOCKED);
        PyGILState_Release(state);
    }
};

}  // namespace

void load() {
    if (is_forked) fail(Code::SERVER_NOT_READY, "a forked child cannot use its parent's server");
    static std::mutex loading;
    std::lock_guard<std::mutex> lock(loading);
    if (is_loaded) return;
    static const PyStatus status = Py_IsInitialized() ? PyStatus_Ok() : initialize_on_main_thread();
    if (PyStatus_Exception(status)) fail_to_load(status.err_msg ? status.err_msg : "Python did not start");
    Gil gil;
    Object module = own(PyImport_ImportModule("tensorgate.cli.ovms.embedded"));
    server = own(PyObject_CallMethod(module.get(), "new_server", "s", TENSORGATE_VERSION)).release();
    pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
    is_loaded = true;
}

bool loaded() { return is_loaded && !is_forked && Py_IsInitialized(); }

void require_loaded() {
    if (!loaded()) fail(Code::SERVER_NOT_READY, NOT_RUNNING);
}

void stop_at_exit() {
    std::atexit([] {
        if (!loaded()) return;
        Gil gil;
        OVMS_StatusDelete(guarded([] { call("stop", nullptr); }));
        if (is_ours) PyRun_SimpleString("import atexit; atexit._run_exitfuncs()");
    });
}

Gil::Gil() {
    bool is_new = !PyGILState_GetThisThreadState();
    state = PyGILState_Ensure();
    if (is_new) thread_local Resident resident;
}

void rethrow() {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Object held[] = {Object(type), Object(value), Object(traceback)};
    if (traceback) PyException_SetTraceback(value, traceback);

    Object told(server ? PyObject_CallMethod(server, "explain", "O", value) : PyObject_ASCII(value));
    unsigned code;
    const char* text;
    if (told && !server && (text = PyUnicode_AsUTF8(told.get()))) fail_to_load(text);
    if (told && server && PyArg_ParseTuple(told.get(), "Iy", &code, &text)) fail(Code(code), text);
    PyErr_Clear();
    throw std::bad_alloc();
}

Object own(PyObject* result) {
    if (!result) rethrow();
    return Object(result);
}

Object to_bytes(const std::string& text) { return own(PyBytes_FromStringAndSize(text.data(), text.size())); }

std::string from_bytes(PyObject* bytes) {
    char* data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0) rethrow();
    return std::string(data, size);
}

std::vector<int64_t> from_integers(PyObject* sequence) {
    return vector_of(sequence, [](PyObject* item) { return int64_t(PyLong_AsLongLong(item)); });
}

}  // namespace python
