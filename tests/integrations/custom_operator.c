/* A library for register_custom_ops_library, whose local.Triple takes a vector of two floats.
 *
 * ONNX Runtime's wheel has no header. Its API is a table that only grows, so these places hold.
 */

#include <stddef.h>
#include <stdint.h>

enum { CREATE_DOMAIN = 26, ADD_TO_DOMAIN = 27, ADD_DOMAIN = 28, DATA_OF = 51, INPUT = 90, OUTPUT = 91 };
enum { VERSION = 8, FLOAT = 1, REQUIRED = 0 };

static void **api;

#define CALL(place, parameters, ...) ((void *(*)parameters)api[place])(__VA_ARGS__)

static void *create_kernel(void *op, void *table, void *info) { return op; }
static const char *name(void *op) { return "Triple"; }
static const char *provider(void *op) { return NULL; }
static int type(void *op, size_t index) { return FLOAT; }
static size_t count(void *op) { return 1; }
static int need(void *op, size_t index) { return REQUIRED; }
static void destroy(void *kernel) {}

static void compute(void *kernel, void *context) {
    int64_t length = 2;
    void *input, *output;
    float *x, *y;
    CALL(INPUT, (void *, size_t, void **), context, 0, &input);
    CALL(OUTPUT, (void *, size_t, int64_t *, size_t, void **), context, 0, &length, 1, &output);
    CALL(DATA_OF, (void *, float **), input, &x);
    CALL(DATA_OF, (void *, float **), output, &y);
    for (int i = 0; i < length; i++) y[i] = 3 * x[i];
}

static struct {
    uint32_t version;
    void *methods[11];
} triple = {
    VERSION, {create_kernel, name, provider, type, count, type, count, compute, destroy, need, need}
};

void *RegisterCustomOps(void *options, void **(**get_api)(uint32_t)) {
    void *domain;
    api = (*get_api)(VERSION);
    CALL(CREATE_DOMAIN, (const char *, void **), "local", &domain);
    CALL(ADD_TO_DOMAIN, (void *, void *), domain, &triple);
    return CALL(ADD_DOMAIN, (void *, void *), options, domain);
}
