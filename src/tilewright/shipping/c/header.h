// ${name}: a model compiled by Tilewright for ${triple}.
// CPU features: ${features}
// Link ${name}.o with ${libraries}, and pass the bytes of ${name}.weights to ${name}_create.
//
// Inputs
${inputs}
// Outputs
${outputs}

#ifndef TILEWRIGHT_MODEL_${name}
#define TILEWRIGHT_MODEL_${name}

#include <stddef.h>
#include <stdint.h>

// Every exported model shares these, so one's outputs can be another's inputs.
#ifndef TILEWRIGHT_TYPES
#define TILEWRIGHT_TYPES

enum tilewright_status {
  TILEWRIGHT_OK = 0,
  TILEWRIGHT_BAD_INPUT = 1,
  TILEWRIGHT_OUT_OF_MEMORY = 2,
  TILEWRIGHT_WRONG_WEIGHTS = 5,
  TILEWRIGHT_WRONG_CPU = 6
};

// ONNX's numbers. An element narrower than a byte takes a whole byte.
enum tilewright_dtype {
${dtypes}
};

// A contiguous row-major array, aligned to its elements.
typedef struct tilewright_tensor {
  void *data;
  int32_t dtype;
  int32_t rank;
  int64_t sizes[${max_rank}];
} tilewright_tensor;

#endif

#define TILEWRIGHT_FLOAT8_E8M0FNU 24

#define ${name}_INPUT_COUNT ${input_count}
#define ${name}_OUTPUT_COUNT ${output_count}

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ${name}_model ${name}_model;

// Checks the CPU and the weights, and sets *model, to null on failure. Returns a tilewright_status.
// The weights must stay unchanged until the model is destroyed. They are copied only if they are
// not aligned to 64 bytes. With 0 threads, the model has one for each fast core that it may use.
int32_t ${name}_create(const void *weights, size_t size, int32_t threads, ${name}_model **model);

// Runs the model, and returns a tilewright_status. Both arrays are in the order listed above. It
// only reads the inputs. It allocates the outputs, or zeroes them on failure. Any number of threads
// may run one model at once.
int32_t ${name}_run(${name}_model *model, const tilewright_tensor *inputs,
    tilewright_tensor *outputs);

// Frees the outputs of one run, and zeroes them. They may outlive their model.
void ${name}_free_outputs(tilewright_tensor *outputs);

// No run may be in progress. The model may be null.
void ${name}_destroy(${name}_model *model);

// Why the calling thread's last failed call to one of these functions failed.
const char *${name}_error(void);

#ifdef __cplusplus
}
#endif
${streams}
#endif
