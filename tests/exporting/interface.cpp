// Linked with mmap, munmap and pthread_create wrapped, so that it can count them and make them fail.
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cassert>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#include "model.h"
#include "other/other.h"

static std::atomic<long> mapped, maps, threads_left{1000};
static bool has_memory = true;

extern "C" {
void *__real_mmap(void *, size_t, int, int, int, off_t);
int __real_munmap(void *, size_t);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

void *__wrap_mmap(void *at, size_t size, int protection, int flags, int file, off_t offset) {
    if (!has_memory) return MAP_FAILED;
    mapped += size, maps++;
    return __real_mmap(at, size, protection, flags, file, offset);
}
int __wrap_munmap(void *at, size_t size) {
    mapped -= size;
    return __real_munmap(at, size);
}
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument) {
    return threads_left-- > 0 ? __real_pthread_create(thread, how, run, argument) : EAGAIN;
}
}

using Floats = std::vector<float>;

static Floats result_of(model_context *context, const Floats &x) {
    Floats y(MODEL_OUTPUT_COUNT);
    assert(model_run(context, x.data(), y.data()) == MODEL_OK);
    return y;
}

static void creation_fails_cleanly() {
    model_context *context = reinterpret_cast<model_context *>(8);
    assert(model_create(-1, &context) == MODEL_INVALID_ARGUMENT && !context);
    assert(model_create(1025, &context) == MODEL_INVALID_ARGUMENT && model_memory_bytes(1025) == 0);
    assert(model_create(1, nullptr) == MODEL_INVALID_ARGUMENT);
    assert(model_create_with("neon", 1, &context) == MODEL_UNSUPPORTED_PROCESSOR);
    has_memory = false;
    assert(model_create(1, &context) == MODEL_OUT_OF_MEMORY);
    has_memory = true, threads_left = 2;
    assert(model_create(8, &context) == MODEL_NO_THREADS && !context && mapped == 0);
    threads_left = 1000;
    model_destroy(nullptr);
    assert(!model_kernels(nullptr) && strstr(model_error_message(MODEL_OUT_OF_MEMORY), "memory") && *model_error_message(-5));
}

static void bad_calls_get_errors(model_context *context, Floats x) {
    Floats y(MODEL_OUTPUT_COUNT);
    assert(model_run(nullptr, x.data(), y.data()) == MODEL_INVALID_ARGUMENT);
    assert(model_run(context, nullptr, y.data()) == MODEL_INVALID_ARGUMENT);
    assert(model_run(context, y.data() + 5, y.data()) == MODEL_INVALID_ARGUMENT);
    assert(!model_workspace_bytes(0, 1, 1) && !model_workspace_bytes(-1, 1, 1) && !model_workspace_bytes(1 << 30, 1 << 30, 16));
    std::vector<char> room(model_workspace_bytes(8, 16, 32), -1);
    std::vector<uint16_t> labels(x.size());
    auto segment = [&](size_t bytes) { return model_segment(context, x.data(), 8, 16, 32, room.data(), bytes, labels.data()); };
    assert(segment(room.size() - 1) == MODEL_INVALID_ARGUMENT && segment(room.size()) == MODEL_OK);
    x.back() = INFINITY;
    assert(segment(room.size()) == MODEL_NOT_FINITE);
}

static void a_shared_context_is_busy(model_context *context, const Floats &x, const Floats &expected) {
    std::atomic<bool> was_busy{false};
    auto call = [&] {
        for (Floats y(MODEL_OUTPUT_COUNT); !was_busy;) {
            int status = model_run(context, x.data(), y.data());
            assert(status == MODEL_BUSY || y == expected);
            if (status == MODEL_BUSY) was_busy = true;
        }
    };
    std::thread other(call);
    call();
    other.join();
}

int main() {
    Floats x(MODEL_INPUT_COUNT);
    for (size_t i = 0; i < x.size(); i++) x[i] = std::sin(i * 0.7f);
    creation_fails_cleanly();

    model_context *context;
    assert(model_create(3, &context) == MODEL_OK && mapped == (long)model_memory_bytes(3));
    long maps_before = maps;
    const Floats expected = result_of(context, x);
    bad_calls_get_errors(context, x);
    a_shared_context_is_busy(context, x, expected);
    assert(maps == maps_before);
    model_destroy(context);

    std::vector<std::thread> callers;
    for (int threads : {0, 1, 2, 5, 40})
        callers.emplace_back([&, threads] {
            model_context *own;
            other_context *second;
            assert(model_create(threads, &own) == MODEL_OK && other_create(2, &second) == OTHER_OK);
            for (int round = 0; round < 10; round++) {
                float y[OTHER_OUTPUT_COUNT];
                assert(result_of(own, x) == expected);
                assert(other_run(second, x.data(), y) == OTHER_OK && y[0] == 2 * x[2] && y[5] == 2 * x[3]);
            }
            model_destroy(own), other_destroy(second);
        });
    for (auto &each : callers) each.join();

    assert(model_create_with("sse", 1, &context) == MODEL_OK && !strcmp(model_kernels(context), "sse"));
    model_destroy(context);
    assert(mapped == 0 && !model_label_name(0) && !model_label_name(-1));
    printf("%s|%s|%s", model_label_name(1), model_label_name(2), model_label_name(7));
}
