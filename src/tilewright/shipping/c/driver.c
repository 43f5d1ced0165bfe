// Runs an export named "model" once, for emulation.py: driver WEIGHTS THREADS
//
// It reads the inputs from stdin, each a tensor, its size in bytes and its data, and then the size
// of each output's elements. It writes the outputs to stdout, each a tensor and its data. If the
// model fails, it writes the message to stdout and exits with FAILED plus the status.

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

enum { FAILED = 64 };

#ifdef model_STREAM_INPUT_COUNT
enum { INPUTS = model_STREAM_INPUT_COUNT, OUTPUTS = model_STREAM_OUTPUT_COUNT };

static int32_t run(model_model *model, tilewright_tensor *inputs, tilewright_tensor *outputs) {
  model_stream stream;
  model_stream_open(&stream, model);
  int32_t status = model_stream_run(&stream, inputs, outputs);
  model_stream_reset(&stream);
  return status;
}
#else
enum { INPUTS = model_INPUT_COUNT, OUTPUTS = model_OUTPUT_COUNT };
#define run model_run
#endif

static void require(int condition, const char *step) {
  if (!condition) {
    perror(step);
    exit(1);
  }
}

static void check(int32_t status) {
  if (status != TILEWRIGHT_OK) {
    fputs(model_error(), stdout);
    exit(FAILED + status);
  }
}

static void receive(void *data, size_t size) {
  require(fread(data, 1, size, stdin) == size, "reading the inputs");
}

// Memory that ends where an unreadable page begins, so that a read past an input is a crash.
static void *allocate_guarded(size_t size) {
  size_t page = sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
  char *start = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED && mprotect(start + room, page, PROT_NONE) == 0, "mapping an input");
  return start + room - size;
}

int main(int argc, char **argv) {
  require(argc == 3, "usage: driver WEIGHTS THREADS");
  int file = open(argv[1], O_RDONLY);
  off_t size = lseek(file, 0, SEEK_END);
  void *weights = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
  require(weights != MAP_FAILED, argv[1]);

  static tilewright_tensor inputs[model_INPUT_COUNT + 1], outputs[model_OUTPUT_COUNT + 1];
  for (int i = 0; i < INPUTS; i++) {
    int64_t bytes;
    receive(&inputs[i], sizeof inputs[i]);
    receive(&bytes, sizeof bytes);
    inputs[i].data = allocate_guarded(bytes);
    receive(inputs[i].data, bytes);
  }

  model_model *model;
  check(model_create(weights, size, atoi(argv[2]), &model));
  check(run(model, inputs, outputs));

  for (int i = 0; i < OUTPUTS; i++) {
    int64_t bytes;
    receive(&bytes, sizeof bytes);
    for (int axis = 0; axis < outputs[i].rank; axis++) bytes *= outputs[i].sizes[axis];
    fwrite(&outputs[i], sizeof outputs[i], 1, stdout);
    fwrite(outputs[i].data, 1, bytes, stdout);
  }
  model_free_outputs(outputs);
  model_destroy(model);
  return 0;
}
