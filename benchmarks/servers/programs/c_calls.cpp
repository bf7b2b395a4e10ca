// Calls a model through the C API, in a folder that suites/embedded.py has filled:
//     c_calls THREADS CALLS SECONDS [INPUT TYPE WIDTH]...
// Each thread stops after CALLS or SECONDS. An input is one row, in the file of its name, and the first
// output must match the file `expected`. Prints each call's seconds if there is one thread, then the resident
// bytes.
#include <ovms.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <fstream>
#include <iostream>
#include <iterator>
#include <list>
#include <thread>
#include <vector>

using Clock = std::chrono::steady_clock;

void require(bool truth, const char* complaint) {
    if (!truth) std::cerr << complaint << std::endl, _exit(1);
}

void check(OVMS_Status* status) {
    const char* details = "";
    if (status) OVMS_StatusDetails(status, &details);
    require(!status, details);
}

std::vector<char> contents(const char* name) {
    std::ifstream file(name, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

void compare(OVMS_InferenceResponse* response, const std::vector<char>& expected) {
    const char* name;
    OVMS_DataType type;
    const int64_t* shape;
    size_t rank, bytes;
    const void* data;
    OVMS_BufferType memory;
    uint32_t device;
    check(OVMS_InferenceResponseOutput(response, 0, &name, &type, &shape, &rank, &data, &bytes, &memory,
                                       &device));
    require(bytes == expected.size(), "an answer has the wrong size");
    auto got = static_cast<const float*>(data), right = reinterpret_cast<const float*>(expected.data());
    for (size_t i = 0; i < bytes / sizeof(float); ++i)
        require(std::abs(got[i] - right[i]) <= 1e-5 + 1e-4 * std::abs(right[i]), "an answer is wrong");
}

int main(int count, char** arguments) {
    const long threads = atol(arguments[1]), calls = atol(arguments[2]);
    const std::chrono::duration<double> limit(atof(arguments[3]));
    OVMS_Server* server;
    OVMS_ServerSettings* settings;
    OVMS_ModelsSettings* models;
    check(OVMS_ServerNew(&server));
    check(OVMS_ServerSettingsNew(&settings));
    check(OVMS_ModelsSettingsNew(&models));
    check(OVMS_ModelsSettingsSetConfigPath(models, "config.json"));
    check(OVMS_ServerStartFromConfigurationFile(server, settings, models));

    OVMS_InferenceRequest* request;
    check(OVMS_InferenceRequestNew(&request, server, "model", 0));
    std::list<std::vector<char>> inputs;
    for (char** input = arguments + 4; input < arguments + count; input += 3) {
        const int64_t shape[] = {1, atol(input[2])};
        const auto& data = inputs.emplace_back(contents(input[0]));
        check(OVMS_InferenceRequestAddInput(request, input[0], OVMS_DataType(atoi(input[1])), shape, 2));
        check(OVMS_InferenceRequestInputSetData(request, input[0], data.data(), data.size(),
                                                OVMS_BUFFERTYPE_CPU, 0));
    }

    const std::vector<char> expected = contents("expected");
    std::vector<std::chrono::duration<double>> times;
    auto repeat = [&] {
        const auto first = Clock::now();
        for (long call = 0; call < calls && Clock::now() - first < limit; ++call) {
            OVMS_InferenceResponse* response;
            const auto began = Clock::now();
            check(OVMS_Inference(server, request, &response));
            const auto answered = Clock::now();
            compare(response, expected);
            const auto compared = Clock::now();
            OVMS_InferenceResponseDelete(response);
            if (threads == 1) times.push_back((answered - began) + (Clock::now() - compared));
        }
    };
    std::vector<std::thread> callers;
    for (long i = 0; i < threads; ++i) callers.emplace_back(repeat);
    for (auto& caller : callers) caller.join();

    for (auto took : times) std::cout << took.count() << '\n';
    long size, resident;
    std::ifstream("/proc/self/statm") >> size >> resident;
    std::cout << resident * getpagesize() << '\n';
}
