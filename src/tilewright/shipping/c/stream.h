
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

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ${name}_stream {
  ${name}_model *model;
  int64_t private_[${private_words}];
} ${name}_stream;

// Starts a stream, which holds no memory until it is run.
void ${name}_stream_open(${name}_stream *stream, ${name}_model *model);

// As ${name}_run, on the stream's inputs. `outputs` has room for ${name}_OUTPUT_COUNT tensors, and
// is freed with ${name}_free_outputs. A failed run leaves the state as it was.
int32_t ${name}_stream_run(${name}_stream *stream, const tilewright_tensor *inputs,
    tilewright_tensor *outputs);

// Runs `count` different streams of one model in one pass over the weights. Each gets the bits that
// it would get alone. `inputs` has ${name}_STREAM_INPUT_COUNT tensors for each stream in turn, and
// `outputs` room for ${name}_OUTPUT_COUNT for each, which ${name}_free_outputs frees one stream at a
// time. A failed run leaves every stream as it was.
int32_t ${name}_run_streams(${name}_stream *const *streams, int64_t count,
    const tilewright_tensor *inputs, tilewright_tensor *outputs);

// The length of the state that grows, or 0 if there is none.
int64_t ${name}_stream_length(const ${name}_stream *stream);

// Frees the state. The stream is then at its start again, and may be dropped.
void ${name}_stream_reset(${name}_stream *stream);

#ifdef __cplusplus
}
#endif
