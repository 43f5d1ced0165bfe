// Streams two ones a call through the model m, and prints the number that each call gives.
#include <stdio.h>

#include "m.h"

int main(void) {
  static char weights[1 << 10];
  float ones[] = {1, 1};
  size_t size = fread(weights, 1, sizeof weights, fopen("m.weights", "rb"));
  m_model *model;
  m_stream stream;
  tilewright_tensor input = {ones, TILEWRIGHT_FLOAT32, 1, {2}}, outputs[m_OUTPUT_COUNT];
  if (m_create(weights, size, 1, &model)) return 1;
  m_stream_open(&stream, model);
  for (int call = 0; call < 4; call++) {
    if (m_stream_run(&stream, &input, outputs)) return 2;
    printf("%g\n", *(float *)outputs[0].data);
    m_free_outputs(outputs);
  }
  m_destroy(model);  // A stream's state may outlive its model.
  m_stream_reset(&stream);
  return 0;
}
