// Reads the name of a promise from each line of its input, checks it, and prints "kept".
#include <malloc.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <clocale>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "harness.h"

using Shape = std::vector<int64_t>;
using Floats = std::vector<float>;
using Response = OVMS_InferenceResponse*;

const char* config;
const float X[] = {1, 2};

struct Request {
    OVMS_InferenceRequest* raw;
    Response response = nullptr;

    Request(const char* name, int64_t version = 0) {
        OK(OVMS_InferenceRequestNew(&raw, server(), name, version));
    }
    ~Request() { OVMS_InferenceRequestDelete(raw), OVMS_InferenceResponseDelete(response); }

    Request& in(const char* name = "x", const Shape& shape = {1, 2}, const void* data = X,
                size_t bytes = sizeof X, OVMS_DataType type = FP32, OVMS_BufferType memory = CPU,
                uint32_t device = 0) {
        OK(OVMS_InferenceRequestAddInput(raw, name, type, shape.data(), shape.size()));
        OK(OVMS_InferenceRequestInputSetData(raw, name, data, bytes, memory, device));
        return *this;
    }
    Request& out(const char* name, const Shape& shape, void* data, size_t bytes, OVMS_DataType type = FP32) {
        OK(OVMS_InferenceRequestAddOutput(raw, name, type, shape.data(), shape.size()));
        OK(OVMS_InferenceRequestOutputSetData(raw, name, data, bytes, CPU, 0));
        return *this;
    }
    Request& then(OVMS_InferenceRequestCompletionCallback_t callback, void* context) {
        OK(OVMS_InferenceRequestSetCompletionCallback(raw, callback, context));
        return *this;
    }
    OVMS_Status* infer() {
        OVMS_InferenceResponseDelete(response);
        response = nullptr;
        return OVMS_Inference(server(), raw, &response);
    }
    OVMS_Status* submit() { return OVMS_InferenceAsync(server(), raw); }
    Output answer(uint32_t index = 0) { return OK(infer()), output(response, index); }
};

Floats floats(const Output& y) { return Floats((const float*)y.data, (const float*)y.data + y.bytes / 4); }
#define EXPECT_FLOATS(y, ...) EXPECT(floats(y) == (Floats{__VA_ARGS__}))

struct Mailbox {
    sem_t arrived;
    Response response = nullptr;
    uint32_t flag = 99;
    std::thread::id thread;

    Mailbox() { sem_init(&arrived, 0, 0); }
    static void put(Response response, uint32_t flag, void* context) {
        auto box = static_cast<Mailbox*>(context);
        box->response = response, box->flag = flag, box->thread = std::this_thread::get_id();
        sem_post(&box->arrived);
    }
    Response take() { return sem_wait(&arrived), response; }
    bool empty() { return sem_trywait(&arrived) != 0; }
};

void models_versions_and_pipelines_answer() {
    EXPECT_FLOATS(Request("m").in().answer(), 11, 12);
    EXPECT_FLOATS(Request("m", 1).in().answer(), 2, 3);
    EXPECT_FLOATS(Request("twice").in().answer(), 21, 22);
    EXPECT_FLOATS(Request("isolated").in().answer(), 2, 3);
    EXPECT(Request("add_onnx").in("x", {0, 2}, nullptr, 0).answer().bytes == 0);
    alignas(4) char odd[1 + sizeof X];
    EXPECT_FLOATS(Request("add_onnx").in("x", {1, 2}, memcpy(odd + 1, X, sizeof X)).answer(), 2, 3);
}

void outputs_have_mapped_names_in_order() {
    const float b[] = {1, 2, 3};
    Request request("mapped");
    Output first = request.in("a").in("b", {1, 3}, b, sizeof b).answer(),
           second = output(request.response, 1);
    EXPECT(!strcmp(first.name, "doubled") && first.type == FP32 && !strcmp(second.name, "negated"));
    EXPECT(Shape(second.shape, second.shape + second.rank) == (Shape{1, 3}));
    EXPECT_FLOATS(first, 2, 4), EXPECT_FLOATS(second, -1, -2, -3);
    uint32_t outputs, parameters;
    OK(OVMS_InferenceResponseOutputCount(request.response, &outputs));
    OK(OVMS_InferenceResponseParameterCount(request.response, &parameters));
    EXPECT(outputs == 2 && parameters == 0);
    OVMS_BufferType memory;
    Output o;
    FAILS(OVMS_InferenceResponseOutput(request.response, 2, &o.name, &o.type, &o.shape, &o.rank, &o.data,
                                       &o.bytes, &memory, &outputs),
          250, "index 2");
    FAILS(OVMS_InferenceResponseParameter(request.response, 0, &o.type, &o.data), 249, "no parameters");
}

void every_type_passes_through() {
#define TYPE(name, bytes)                          \
    {                                              \
        "same_" #name, OVMS_DATATYPE_##name, bytes \
    }
    const struct {
        const char* model;
        OVMS_DataType type;
        size_t bytes;
    } types[] = {TYPE(BF16, 2), TYPE(FP64, 8), TYPE(FP32, 4), TYPE(FP16, 2), TYPE(I64, 8),
                 TYPE(I32, 4),  TYPE(I16, 2),  TYPE(I8, 1),   TYPE(U64, 8),  TYPE(U32, 4),
                 TYPE(U16, 2),  TYPE(U8, 1),   TYPE(BOOL, 1)};
    alignas(8) const char bits[16] = {1, 0, 7, 63, 3, 1, 9, 64, 5, 5, 5, 5, 5, 5, 5, 65};
    for (auto [model, type, bytes] : types) {
        Request request(model);
        Output y = request.in("x", {2}, bits, 2 * bytes, type).answer();
        EXPECT(y.type == type && y.bytes == 2 * bytes && !memcmp(y.data, bits, y.bytes));
        alignas(8) char own[16] = {};
        y = request.out("y", {2}, own, 2 * bytes, type).answer();
        EXPECT(y.data == own && !memcmp(own, bits, 2 * bytes));
    }
    Request scalar("scalar");
    float own;
    EXPECT(scalar.in("x", {}, X, 4).out("y", {}, &own, 4).answer().rank == 0 && own == 2);
}

void strings_are_std_strings() {
    const std::string words[] = {"", std::string("a\0b", 3), "żółw" + std::string(5000, 'x')};
    Request request("same_STRING");
    Output y = request.in("x", {3}, words, sizeof words, OVMS_DATATYPE_STRING).answer();
    EXPECT(y.type == OVMS_DATATYPE_STRING && y.bytes == sizeof words);
    for (int i = 0; i < 3; ++i) EXPECT(static_cast<const std::string*>(y.data)[i] == words[i]);
    FAILS(Request("same_STRING").in("x", {3}, "abc", 3, OVMS_DATATYPE_STRING).infer(), 60, "3 std::string");
    FAILS(OVMS_InferenceRequestAddOutput(request.raw, "y", OVMS_DATATYPE_STRING, nullptr, 0), 78, "response");
}

void the_callers_buffer_is_written_once() {
    for (const char* name : {"m", "add_onnx", "twice", "isolated"}) {
        float own[2] = {}, spare[2] = {};
        Request request(name);
        Floats expected = floats(request.in().answer());
        Output y =
            request.out("y", {1, 2}, own, sizeof own).out("unknown", {1, 2}, spare, sizeof spare).answer();
        EXPECT(y.data == own && floats(y) == expected);
        own[0] = -1;
        OK(OVMS_InferenceRequestRemoveOutput(request.raw, "y"));
        EXPECT(floats(request.answer()) == expected && own[0] == -1);
    }
    float own[4];
    FAILS(Request("m").in().out("y", {1, 2}, own, 4).infer(), 60, "output 'y' has 4 bytes; expected 8");
    FAILS(Request("m").in().out("y", {1, 3}, own, 12).infer(), 57, "output 'y' has shape [1, 3]");
    FAILS(Request("m").in().out("y", {1, 2}, (char*)own + 1, 8).infer(), 62, "not aligned");
    FAILS(Request("add_onnx").in().out("y", {2, 2}, own, 16).infer(), 69, "expected FP32 [1, 2]");
}

void nothing_keeps_the_callers_memory() {
    float x[] = {1, 2};
    Request request("remembers");
    Output y = request.in("x", {1, 2}, x).answer();
    x[0] = 7;
    EXPECT_FLOATS(y, 1, 2);
    EXPECT_FLOATS(request.answer(), 1, 2);  // the first input that the handler saw
}

void bad_requests_are_explained() {
    FAILS(Request("no\xff").in().infer(), 144, "no model named 'no");
    FAILS(Request("m", 9).in().infer(), 47, "it serves [1, 2]");
    FAILS(Request("m", -1).in().infer(), 47, "no version -1");
    FAILS(Request("broken", 1).in().infer(), 49, "model 'broken' version 1: ");
    FAILS(Request("graph").in().infer(), 144, "over REST or gRPC");
    FAILS(Request("m").infer(), 51, "expected ['x']");
    FAILS(Request("m").in("z").infer(), 52, "['z']");
    FAILS(Request("m").in("x", {2}).infer(), 55, "expected [1, 2]");
    FAILS(Request("m").in("x", {2, 2}).infer(), 56, "[2, 2]");
    FAILS(Request("m").in("x", {1, 3}).infer(), 57, "[1, 3]");
    FAILS(Request("add_onnx").in("x", {-1, -2}).infer(), 57, "0 or more");
    FAILS(Request("add_onnx").in("x", {INT64_MAX, INT64_MAX}).infer(), 57, "limit");
    FAILS(Request("m").in("x", {1, 2}, X, 8, OVMS_DATATYPE_I32).infer(), 58, "INT32; expected FP32");
    FAILS(Request("m").in("x", {1, 2}, X, 8, OVMS_DataType(31)).infer(), 58, "number 31");
    for (size_t bytes : {size_t(0), size_t(7), size_t(9), SIZE_MAX})
        FAILS(Request("m").in("x", {1, 2}, X, bytes).infer(), 60, "expected 8");
    FAILS(Request("m").in("x", {1, 2}, nullptr).infer(), 247, "NULL");
    FAILS(Request("m").in("x", {1, 2}, X, 8, FP32, OVMS_BUFFERTYPE_GPU).infer(), 62, "OVMS_BUFFERTYPE_CPU");
    FAILS(Request("m").in("x", {1, 2}, X, 8, FP32, OVMS_BUFFERTYPE_OPENCL).infer(), 78, "OpenCL");
    FAILS(Request("m").in("x", {1, 2}, X, 8, FP32, CPU, 1).infer(), 63, "device 1");
    FAILS(OVMS_ServerSetGlobalVADisplay(server(), &config), 78, "VA");
}

void calls_in_the_wrong_order_are_explained() {
    Request request("m");
    OVMS_InferenceRequest* raw = request.raw;
    const int64_t shape[] = {1, 2};
    FAILS(OVMS_InferenceRequestInputSetData(raw, "x", X, 8, CPU, 0), 251, "input 'x' has not been added");
    FAILS(OVMS_InferenceRequestOutputRemoveData(raw, "y"), 252, "output 'y'");
    FAILS(OVMS_InferenceRequestRemoveInput(raw, "x"), 253, "'x'");
    FAILS(OVMS_InferenceRequestAddInput(raw, "x", FP32, shape, SIZE_MAX), 55, "the limit is 32");
    request.in();
    FAILS(OVMS_InferenceRequestAddInput(raw, "x", FP32, shape, 2), 245, "already");
    FAILS(OVMS_InferenceRequestInputSetData(raw, "x", X, 8, CPU, 0), 244, "remove that first");
    OK(OVMS_InferenceRequestInputRemoveData(raw, "x"));
    FAILS(OVMS_InferenceRequestInputRemoveData(raw, "x"), 248, "no data");
    FAILS(request.infer(), 247, "no data");
    FAILS(request.submit(), 69, "no callback");
    OK(OVMS_InferenceRequestAddParameter(raw, "p", FP32, X, 4));
    FAILS(OVMS_InferenceRequestAddParameter(raw, "p", FP32, X, 4), 246, "already");
    OK(OVMS_InferenceRequestRemoveParameter(raw, "p"));
    FAILS(OVMS_InferenceRequestRemoveParameter(raw, "p"), 249, "'p'");
    FAILS(start(config, new_settings()), 260, "is running");
}

void callbacks_are_called_once() {
    Mailbox box;
    Request request("m");
    OK(request.in().then(Mailbox::put, &box).infer());
    EXPECT(box.take() == request.response && box.flag == 0 && box.thread == std::this_thread::get_id());
    FAILS(Request("m").then(Mailbox::put, &box).infer(), 51, "");
    EXPECT(!box.take() && box.flag == 1);
    FAILS(Request("m").then(Mailbox::put, &box).submit(), 51, "");
    for (const char* name : {"m", "twice"}) {
        OK(Request(name).in().then(Mailbox::put, &box).submit());
        EXPECT(floats(output(box.take(), 0)) == floats(Request(name).in().answer()));
        EXPECT(box.flag == 0 && box.thread != std::this_thread::get_id());
        OVMS_InferenceResponseDelete(box.response);
    }
    EXPECT(box.empty());
}

void a_failed_run_reaches_the_caller() {
    Mailbox box;
    FAILS(Request("fails").in().infer(), 69, "as asked");
    OK(Request("fails").in().then(Mailbox::put, &box).submit());
    EXPECT(!box.take() && box.flag == 1);
}

void a_callback_may_infer() {
    Mailbox box;
    auto again = [](Response response, uint32_t, void* box) {
        OVMS_InferenceResponseDelete(response);
        EXPECT_FLOATS(Request("twice").in().answer(), 21, 22);
        OK(Request("m").in().then(Mailbox::put, box).submit());
    };
    OK(Request("m").in().then(again, &box).submit());
    EXPECT_FLOATS(output(box.take(), 0), 11, 12);
    OVMS_InferenceResponseDelete(box.response);
}

OVMS_ServableState state(const char* name, int64_t version) {
    OVMS_ServableState found;
    return OK(OVMS_GetServableState(server(), name, version, &found)), found;
}

void servables_describe_themselves() {
    for (const char* name : {"m", "twice", "graph"}) EXPECT(state(name, 0) == OVMS_STATE_AVAILABLE);
    EXPECT(state("broken", 1) == OVMS_STATE_LOADING_FAILED &&
           state("miswired", 0) == OVMS_STATE_LOADING_FAILED);
    OVMS_ServableState none;
    FAILS(OVMS_GetServableState(server(), "broken", 0, &none), 45, "no available version");
    FAILS(OVMS_GetServableState(server(), "m", 9, &none), 45, "no version 9");

    OVMS_ServableMetadata* metadata;
    OK(OVMS_GetServableMetadata(server(), "ranged", 0, &metadata));
    uint32_t inputs, outputs;
    OK(OVMS_ServableMetadataInputCount(metadata, &inputs)),
        OK(OVMS_ServableMetadataOutputCount(metadata, &outputs));
    Output o;
    int64_t *lows, *highs;
    OK(OVMS_ServableMetadataInput(metadata, 0, &o.name, &o.type, &o.rank, &lows, &highs));
    EXPECT(inputs == 1 && outputs == 1 && !strcmp(o.name, "x") && o.type == FP32);
    EXPECT(Shape(lows, lows + o.rank) == (Shape{-1, 2, 3}) &&
           Shape(highs, highs + o.rank) == (Shape{-1, 5, 3}));
    OK(OVMS_ServableMetadataOutput(metadata, 0, &o.name, &o.type, &o.rank, &lows, &highs));
    EXPECT(!strcmp(o.name, "y"));
    FAILS(OVMS_ServableMetadataOutput(metadata, 1, &o.name, &o.type, &o.rank, &lows, &highs), 250,
          "count is 1");
    FAILS(OVMS_ServableMetadataInfo(metadata, &o.data), 78, "ov::AnyMap");
    OVMS_ServableMetadataDelete(metadata);
}

void the_server_describes_itself() {
    uint32_t major, minor;
    OK(OVMS_ApiVersion(&major, &minor));
    EXPECT(major == 1 && minor == 3);
    OVMS_Metadata* metadata;
    const char* text;
    size_t size;
    OK(OVMS_ServerMetadata(server(), &metadata));
    OK(OVMS_SerializeMetadataToString(metadata, &text, &size));
    EXPECT(size == strlen(text) && strstr(text, "\"ov_version\":\"20"));
    OVMS_StringFree(text);
    OK(OVMS_MetadataFieldByPointer(metadata, "/name", &text, &size));
    EXPECT(std::string(text, size) == "tensorgate");
    OVMS_StringFree(text);
    FAILS(OVMS_MetadataFieldByPointer(metadata, "/age", &text, &size), 9, "'/age'");
    OK(OVMS_ServerMetadataDelete(metadata));
}

void signals_and_the_locale_are_left_alone() {
    for (int number = 1; number < 32; ++number) {
        struct sigaction action;
        sigaction(number, nullptr, &action);
        EXPECT(action.sa_handler == SIG_DFL);
    }
    EXPECT(!strcmp(setlocale(LC_ALL, nullptr), "C"));
}

// One leaked allocation a round would be a Python object, or at least 32 bytes.
void every_allocation_is_freed() {
    const int ROUNDS = 300;
    auto churn = [](int rounds) {
        for (int i = 0; i < rounds; ++i) {
            std::thread(outputs_have_mapped_names_in_order).join();
            strings_are_std_strings(), calls_in_the_wrong_order_are_explained(),
                servables_describe_themselves();
            float own[2];
            Mailbox box;
            OK(Request("add_onnx").in().out("y", {1, 2}, own, 8).then(Mailbox::put, &box).submit());
            OVMS_InferenceResponseDelete(box.take());
        }
        int64_t objects = *static_cast<const int64_t*>(Request("census").in().answer().data);
        struct mallinfo2 heap = mallinfo2();
        return std::pair<int64_t, int64_t>(objects, heap.uordblks + heap.hblkhd);
    };
    // A leak shows in every stretch. A pool or a cache that grows shows in only some.
    auto before = churn(20);
    for (int stretch = 0; stretch < 20; ++stretch) {
        auto after = churn(ROUNDS);
        if (after.first - before.first < ROUNDS / 2 && after.second - before.second < ROUNDS * 16) return;
        std::cerr << "grew by " << after.first - before.first << " objects and "
                  << after.second - before.second << " bytes\n";
        before = after;
    }
    give_up(__LINE__, "memory", "keeps growing");
}

bool is(OVMS_Status* (*question)(OVMS_Server*, bool*)) {
    bool answer;
    return OK(question(server(), &answer)), answer;
}

void started() {
    OK(start(config, new_settings()));
    EXPECT(is(OVMS_ServerLive) && is(OVMS_ServerReady));
}

void stopped() {
    OVMS_ServerDelete(server());
    EXPECT(!is(OVMS_ServerLive) && !is(OVMS_ServerReady));
    FAILS(Request("m").in().infer(), 256, "not running");
}

OVMS_ServerSettings* with_ports() {
    OVMS_ServerSettings* settings = new_settings();
    OK(OVMS_ServerSettingsSetGrpcPort(settings, atoi(getenv("GRPC_PORT"))));
    OK(OVMS_ServerSettingsSetRestPort(settings, atoi(getenv("REST_PORT"))));
    return settings;
}

void listening() {
    OVMS_ServerSettings* settings = with_ports();
    OK(OVMS_ServerSettingsSetLogLevel(settings, OVMS_LOG_INFO));
    OK(OVMS_ServerSettingsSetLogPath(settings, "server.log"));
    OK(OVMS_ServerSettingsSetFileSystemPollWaitSeconds(settings, 0));
    OK(OVMS_ServerSettingsSetSequenceCleanerPollWaitMinutes(settings, 1));
    OK(OVMS_ServerSettingsSetCustomNodeResourcesCleanerIntervalSeconds(settings, 1));
    OK(OVMS_ServerSettingsSetGrpcChannelArguments(settings, "grpc.max_connection_idle_ms=60000"));
    OK(OVMS_ServerSettingsSetGrpcWorkers(settings, 1)), OK(OVMS_ServerSettingsSetRestWorkers(settings, 2));
    OK(OVMS_ServerSettingsSetGrpcMaxThreads(settings, 4)),
        OK(OVMS_ServerSettingsSetGrpcMemoryQuota(settings, 1 << 30));
    OK(OVMS_ServerSettingsSetCacheDir(settings, "cache")),
        OK(OVMS_ServerSettingsSetCpuExtensionPath(settings, ""));
    OK(OVMS_ServerSettingsSetAllowedLocalMediaPath(settings, "media"));
    OK(OVMS_ServerSettingsSetAllowedMediaDomains(settings, "localhost"));
    OK(start(config, settings));
}

void the_port_is_taken() { FAILS(start(config, with_ports()), 257, "cannot listen"); }

void bad_settings_are_explained() {
    FAILS(start("absent.json", new_settings()), 4, "absent.json");
    FAILS(start("cut-short.json", new_settings()), 7, "line 1");
    OVMS_ServerSettings* settings = new_settings();
    FAILS(OVMS_ServerSettingsSetLogLevel(settings, OVMS_LogLevel(5)), 254, "5");
    OK(OVMS_ServerSettingsSetGrpcPort(settings, 70000));
    FAILS(start(config, settings), 257, "--port");
}

void a_stop_finishes_accepted_calls() {
    std::atomic<int> answers{0};
    auto count = [](Response response, uint32_t, void* answers) {
        EXPECT_FLOATS(output(response, 0), 11, 12);
        OVMS_InferenceResponseDelete(response);
        ++*static_cast<std::atomic<int>*>(answers);
    };
    Request request("m");
    Output y = request.in().answer();
    for (int i = 0; i < 2000; ++i) OK(request.then(count, &answers).submit());
    stopped();
    EXPECT(answers == 2000);
    EXPECT_FLOATS(y, 11, 12);
}

void a_callback_may_stop_the_server() {
    Mailbox box;
    auto stop = [](Response response, uint32_t flag, void* box) {
        stopped(), Mailbox::put(response, flag, box);
    };
    OK(Request("m").in().then(stop, &box).submit());
    OVMS_InferenceResponseDelete(box.take());
}

void a_forked_child_gets_a_status() {
    if (fork() == 0)
        FAILS(Request("m").in().infer(), 256, ""), FAILS(start(config, new_settings()), 256, "forked"),
            _exit(0);
    int outcome;
    EXPECT(wait(&outcome) > 0 && outcome == 0);
}

void busy() {
    for (int i = 0; i < 3; ++i)
        std::thread([] {
            Request request("m");
            for (request.in();;) OVMS_StatusDelete(request.infer());
        }).detach();
}

int main(int, char** arguments) {
    for (int inherited : {SIGHUP, SIGINT, SIGQUIT})  // a shell ignores these in a background job
        signal(inherited, SIG_DFL);
#define ROW(promise)      \
    {                     \
        #promise, promise \
    }
    const std::pair<std::string, void (*)()> promises[] = {ROW(models_versions_and_pipelines_answer),
                                                           ROW(outputs_have_mapped_names_in_order),
                                                           ROW(every_type_passes_through),
                                                           ROW(strings_are_std_strings),
                                                           ROW(the_callers_buffer_is_written_once),
                                                           ROW(nothing_keeps_the_callers_memory),
                                                           ROW(bad_requests_are_explained),
                                                           ROW(calls_in_the_wrong_order_are_explained),
                                                           ROW(callbacks_are_called_once),
                                                           ROW(a_failed_run_reaches_the_caller),
                                                           ROW(a_callback_may_infer),
                                                           ROW(servables_describe_themselves),
                                                           ROW(the_server_describes_itself),
                                                           ROW(signals_and_the_locale_are_left_alone),
                                                           ROW(every_allocation_is_freed),
                                                           ROW(started),
                                                           ROW(stopped),
                                                           ROW(listening),
                                                           ROW(the_port_is_taken),
                                                           ROW(bad_settings_are_explained),
                                                           ROW(a_stop_finishes_accepted_calls),
                                                           ROW(a_callback_may_stop_the_server),
                                                           ROW(a_forked_child_gets_a_status),
                                                           ROW(busy)};
    config = arguments[1];
    for (std::string line; std::getline(std::cin, line); std::cout << "kept" << std::endl) {
        int found = 0;
        for (const auto& [name, check] : promises)
            if (name == line) ++found, check();
        EXPECT(found == 1);
    }
}
