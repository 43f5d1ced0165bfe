
// A stream is a series of runs, each of which takes the state that the last one left. It serves one
// thread at a time, and any number may share a model. ${name}_run itself takes the state as tensors.
//
// Inputs of a stream
${inputs}
// Its outputs are the first ${output_count} of the model's.

#include <stdlib.h>
#include <string.h>

#define ${name}_STREAM_INPUT_COUNT ${input_count}
#define ${name}_STREAM_OUTPUT_COUNT ${output_count}

typedef struct ${name}_stream {
  ${name}_model *model;
  int started;
  tilewright_tensor state[${state_count}];
  int64_t lengths[${state_count}];  // Of what grows. A buffer has room for more.
} ${name}_stream;

// Starts a stream, which holds no memory until it is run.
static inline void ${name}_stream_open(${name}_stream *stream, ${name}_model *model) {
  memset(stream, 0, sizeof *stream);
  stream->model = model;
}

// Frees the state. The stream is then at its start again, and may be dropped.
static inline void ${name}_stream_reset(${name}_stream *stream) {
  for (int i = 0; i < ${state_count}; i++) free(stream->state[i].data);
  ${name}_stream_open(stream, stream->model);
}

// The length of the state that grows, or 0 if there is none.
static inline int64_t ${name}_stream_length(const ${name}_stream *stream) {
  int64_t length = 0;
  for (int i = 0; i < ${state_count}; i++)
    if (stream->lengths[i] > length) length = stream->lengths[i];
  return length;
}

// What follows, up to ${name}_stream_run, is private.

// A size is `value`, times the size of an input on `axis` if `input` is not negative.
typedef struct { int input, axis; int64_t value; } ${name}_size_;

typedef struct {
  int input, output, dtype, bytes, rank, axis;
  int length_input;  // Not negative if it grows in place. `output` then gives its length.
  int kept_if;  // If not negative, the output that says whether an empty one is a placeholder.
  ${name}_size_ added, start[${max_rank}];
} ${name}_state_;

static inline int64_t ${name}_size_of_(${name}_size_ size, const tilewright_tensor *all) {
  if (size.input < 0) return size.value;
  return size.axis < all[size.input].rank ? all[size.input].sizes[size.axis] * size.value : 0;
}

static inline size_t ${name}_count_(const tilewright_tensor *x, int first, int end) {
  size_t count = 1;
  for (int axis = first; axis < end; axis++) {
    size_t size = (size_t)x->sizes[axis];
    count = size && count > SIZE_MAX / size ? SIZE_MAX : count * size;
  }
  return count;
}

static inline int ${name}_zeros_(tilewright_tensor *x, int bytes) {
  size_t count = ${name}_count_(x, 0, x->rank);
  return (x->data = calloc(count ? count : 1, (size_t)bytes)) != NULL;
}

static inline int ${name}_enlarge_(
    tilewright_tensor *x, const ${name}_state_ *state, int64_t length, int64_t room) {
  tilewright_tensor larger = *x;
  larger.sizes[state->axis] = room;
  if (!${name}_zeros_(&larger, state->bytes)) return 0;
  size_t width = ${name}_count_(x, state->axis + 1, x->rank) * (size_t)state->bytes;
  for (size_t row = 0; row < ${name}_count_(x, 0, state->axis); row++)
    memcpy((char *)larger.data + row * (size_t)room * width,
        (char *)x->data + row * (size_t)x->sizes[state->axis] * width, (size_t)length * width);
  free(x->data);
  *x = larger;
  return 1;
}

// As ${name}_run, on the stream's inputs. `outputs` has room for ${name}_OUTPUT_COUNT tensors, and
// is freed with ${name}_free_outputs. A failed run leaves the state as it was.
static inline int32_t ${name}_stream_run(
    ${name}_stream *stream, const tilewright_tensor *inputs, tilewright_tensor *outputs) {
  static const int places[] = {${places}};
  static const ${name}_state_ states[] = {
${states}
  };
  tilewright_tensor all[${name}_INPUT_COUNT], next[${state_count}];
  int32_t status = TILEWRIGHT_OK;
  memset(next, 0, sizeof next);
  memset(outputs, 0, ${name}_OUTPUT_COUNT * sizeof *outputs);
  for (int i = 0; places[i] >= 0; i++) all[places[i]] = inputs[i];
  for (int i = 0; i < ${state_count} && !status; i++) {
    const ${name}_state_ *state = &states[i];
    tilewright_tensor *x = &stream->state[i];
    if (!stream->started) {
      x->dtype = state->dtype;
      x->rank = state->rank;
      for (int axis = 0; axis < x->rank; axis++)
        x->sizes[axis] = ${name}_size_of_(state->start[axis], all);
      if (!${name}_zeros_(x, state->bytes)) status = TILEWRIGHT_OUT_OF_MEMORY;
    }
    if (state->length_input >= 0 && !status) {
      tilewright_tensor length = {NULL, TILEWRIGHT_UINT8, 2, {stream->lengths[i]}};
      int64_t needed = stream->lengths[i] + ${name}_size_of_(state->added, all);
      all[state->length_input] = length;
      if (needed > x->sizes[state->axis] &&
          !${name}_enlarge_(x, state, stream->lengths[i], 2 * needed + 1))
        status = TILEWRIGHT_OUT_OF_MEMORY;
    }
    all[state->input] = *x;
  }
  if (!status) status = ${name}_run(stream->model, all, outputs);
  for (int i = 0; i < ${state_count} && !status; i++) {
    const tilewright_tensor *y = &outputs[states[i].output];
    size_t count = ${name}_count_(y, 0, y->rank);
    if (states[i].length_input >= 0) continue;
    if (!count && states[i].kept_if >= 0 && *(char *)outputs[states[i].kept_if].data) continue;
    next[i] = *y;
    if (!${name}_zeros_(&next[i], states[i].bytes)) status = TILEWRIGHT_OUT_OF_MEMORY;
    else memcpy(next[i].data, y->data, count * (size_t)states[i].bytes);
  }
  if (status) {
    for (int i = 0; i < ${state_count}; i++) free(next[i].data);
    if (!stream->started) ${name}_stream_reset(stream);
    ${name}_free_outputs(outputs);
    return status;
  }
  for (int i = 0; i < ${state_count}; i++) {
    if (next[i].data) {
      free(stream->state[i].data);
      stream->state[i] = next[i];
    }
    if (states[i].length_input >= 0) stream->lengths[i] = outputs[states[i].output].sizes[0];
    else if (states[i].axis >= 0) stream->lengths[i] = stream->state[i].sizes[states[i].axis];
  }
  stream->started = 1;
  return TILEWRIGHT_OK;
}
