// Opens a library that holds an export of tests/runtime/probe_model.py, runs it and closes it, many
// times. It prints how many threads are left, and whether the library is.

#include <assert.h>
#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#include "m.h"

#define FIND(name) ((__typeof__(name) *)dlsym(library, #name))

int main(int count, char **arguments) {
  static char weights[1 << 16];
  size_t size = fread(weights, 1, sizeof weights, fopen("m.weights", "rb"));
  for (int i = 0; i < 20; i++) {
    void *library = dlopen("./m.so", RTLD_NOW);
    int64_t plan[] = {600, 3, 0, -1, 100000};
    tilewright_tensor input = {plan, TILEWRIGHT_INT64, 1, {5}}, output;
    m_model *model;
    assert(FIND(m_create)(weights, size, atoi(arguments[count - 1]), &model) == TILEWRIGHT_OK);
    assert(FIND(m_run)(model, &input, &output) == TILEWRIGHT_OK);
    FIND(m_free_outputs)(&output);
    FIND(m_destroy)(model);
    assert(dlclose(library) == 0);
  }
  glob_t threads;
  glob("/proc/self/task/*", 0, NULL, &threads);
  printf("%zu %s\n", threads.gl_pathc, dlopen("./m.so", RTLD_NOW | RTLD_NOLOAD) ? "kept" : "gone");
  return 0;
}
