/* Passes the bytes of standard input to `f`, and writes them out as it leaves them.

   It plays a caller that has data in ZA and has set up a lazy save, and fails unless `f` commits
   that save before it takes ZA for itself. */

#include <stdint.h>
#include <stdio.h>
#include <string.h>

__asm__(".arch armv9-a+sme");

void f(void *memory);

static _Alignas(16) uint8_t memory[1 << 22], contents[256 * 256], saved[256 * 256];

int main(void) {
    size_t size = fread(memory, 1, sizeof memory, stdin), side;
    __asm__("rdsvl %0, #1" : "=r"(side));
    _Alignas(16) struct {
        void *buffer;
        uint16_t slices, reserved[3];
    } block = {saved, side, {0}};

    for (size_t i = 0; i < side * side; i++) contents[i] = i % 251 + 1;
    __asm__ volatile("smstart za");
    for (size_t i = 0; i < side; i++)
        __asm__ volatile("mov x12, %0; ldr za[w12, 0], [%1]" ::"r"(i), "r"(contents + i * side)
                         : "x12", "memory");
    __asm__ volatile("msr tpidr2_el0, %0" ::"r"(&block) : "memory");
    f(memory);

    uint64_t pending, modes;
    __asm__ volatile("mrs %0, tpidr2_el0; mrs %1, svcr" : "=r"(pending), "=r"(modes));
    if (pending || modes || memcmp(saved, contents, side * side)) return 1;
    return fwrite(memory, 1, size, stdout) != size;
}
