// Embeds one sentence with an exported MiniLM, and no Python.
//
//   tilewright compile model.onnx --export build --name minilm
//   cc -I build examples/embed.c build/minilm.o -lm -lpthread -o build/embed
//   build/embed build/minilm.weights 101 7592 2088 102
//
// The arguments after the weights are the sentence's token ids. It prints the mean of the tokens'
// vectors, one number to a line.

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "minilm.h"

enum { MAX_TOKENS = 512 };

int main(int argc, char **argv) {
  int tokens = argc - 2;
  if (tokens < 1 || tokens > MAX_TOKENS) {
    fprintf(stderr, "usage: %s WEIGHTS TOKEN...\n", argv[0]);
    return 2;
  }

  // Mapped weights are aligned, so they are not copied, and processes share them.
  struct stat file;
  int descriptor = open(argv[1], O_RDONLY);
  void *weights = fstat(descriptor, &file) == 0
                      ? mmap(NULL, file.st_size, PROT_READ, MAP_SHARED, descriptor, 0)
                      : MAP_FAILED;
  if (weights == MAP_FAILED) {
    perror(argv[1]);
    return 1;
  }

  int64_t ids[MAX_TOKENS], mask[MAX_TOKENS], types[MAX_TOKENS] = {0};
  for (int i = 0; i < tokens; i++) {
    ids[i] = atoll(argv[i + 2]);
    mask[i] = 1;
  }
  tilewright_tensor inputs[minilm_INPUT_COUNT] = {
      {ids, TILEWRIGHT_INT64, 2, {1, tokens}},
      {mask, TILEWRIGHT_INT64, 2, {1, tokens}},
      {types, TILEWRIGHT_INT64, 2, {1, tokens}},
  };
  tilewright_tensor outputs[minilm_OUTPUT_COUNT];

  minilm_model *model;
  if (minilm_create(weights, file.st_size, 0, &model) != TILEWRIGHT_OK ||
      minilm_run(model, inputs, outputs) != TILEWRIGHT_OK) {
    fprintf(stderr, "%s\n", minilm_error());
    minilm_destroy(model);
    return 1;
  }

  const float *vectors = outputs[0].data;
  int64_t width = outputs[0].sizes[2];
  for (int64_t column = 0; column < width; column++) {
    float sum = 0;
    for (int i = 0; i < tokens; i++) sum += vectors[i * width + column];
    printf("%.7g\n", sum / tokens);
  }

  minilm_free_outputs(outputs);
  minilm_destroy(model);
  return 0;
}
