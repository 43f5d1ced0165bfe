// Runs three streams of the model m in step, and a twin of each alone. Wrong calls come between.
#include <stdio.h>

#include "m.h"

enum { WIDTH = 32, STREAMS = 3, STEPS = 6 };

static tilewright_tensor inputs[STREAMS], outputs[STREAMS * m_OUTPUT_COUNT];

static void fail(m_stream *first, m_stream *second, m_stream *third) {
  m_stream *list[] = {first, second, third};
  int refused = m_run_streams(list, STREAMS, inputs, outputs) == TILEWRIGHT_BAD_INPUT;
  puts(refused && !outputs[0].data ? m_error() : "not refused");
}

int main(void) {
  static char weights[1 << 20];
  static float x[40 * WIDTH];
  static const int first_lengths[STREAMS] = {1, 6, 20};
  size_t size = fread(weights, 1, sizeof weights, fopen("m.weights", "rb"));
  m_model *model, *other;
  m_stream streams[STREAMS], twins[STREAMS], stranger, *list[STREAMS];
  int differ = 0;
  if (!fread(x, sizeof x, 1, fopen("x.bin", "rb"))) return 1;
  if (m_create(weights, size, 2, &model) || m_create(weights, size, 1, &other)) return 2;
  m_stream_open(&stranger, other);
  for (int i = 0; i < STREAMS; i++) {
    m_stream_open(list[i] = &streams[i], model);
    m_stream_open(&twins[i], model);
  }
  for (int step = 0; step < STEPS; step++) {
    for (int i = 0; i < STREAMS; i++) {
      float *start = x + (step + 3 * i) * WIDTH;
      tilewright_tensor input = {start, TILEWRIGHT_FLOAT32, 3, {1, step ? 1 : first_lengths[i], WIDTH}};
      inputs[i] = input;
    }
    if (step == 2) {
      inputs[2].sizes[2] = 7;
      fail(list[0], list[1], list[2]);
      inputs[2].sizes[2] = WIDTH;
      fail(list[0], list[1], list[0]);
      fail(list[0], &stranger, list[2]);
    }
    if (m_run_streams(list, STREAMS, inputs, outputs)) return 3;
    for (int i = 0; i < STREAMS; i++) {
      tilewright_tensor alone[m_OUTPUT_COUNT], *own = outputs + i * m_OUTPUT_COUNT;
      if (m_stream_run(&twins[i], &inputs[i], alone)) return 4;
      differ |= memcmp(own->data, alone->data, (size_t)alone->sizes[1] * WIDTH * sizeof(float));
      m_free_outputs(alone);
      m_free_outputs(own);
    }
  }
  printf("lengths");
  for (int i = 0; i < STREAMS; i++) {
    printf(" %d", (int)m_stream_length(list[i]));
    m_stream_reset(list[i]);
    m_stream_reset(&twins[i]);
  }
  puts(differ ? ", not as alone" : ", as alone");
  m_destroy(model);
  m_destroy(other);
  return 0;
}
