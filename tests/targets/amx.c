/* Interprets AMX on a CPU without it: each instruction traps as illegal, and the handler decodes
   its bytes. Whatever would fault on the hardware is left to fault here.

   All are VEX.128.0F38.W0, in three bytes of prefix:

       opcode  none       66           F3           F2
       49      ldtilecfg  sttilecfg                 tilezero
       4B                 tileloaddt1  tilestored   tileloadd
       5E      tdpbuud    tdpbusd      tdpbsud      tdpbssd

   A product's sums are in ModRM's reg, its A in r/m, and its B in vvvv. */

#define _GNU_SOURCE
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

enum { NONE, P66, PF3, PF2 };
enum { TILES = 8, ROWS = 16, BYTES = 64 };

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} Configuration;

static __thread Configuration configuration;
static __thread uint8_t tiles[TILES][ROWS][BYTES];
static struct sigaction replaced;

/* What tests read, and a fault that they can plant. */
long products, configurations, error_in_sums;

static bool configure(const Configuration *given) {
    static const Configuration released;
    if (given->palette == 0) given = &released;
    if (given->palette > 1 || given->start_row) return false;
    if (memcmp(given->reserved, released.reserved, sizeof released.reserved)) return false;
    for (int i = 0; i < 16; i++) {
        if (given->bytes[i] > (i < TILES ? BYTES : 0) || given->rows[i] > ROWS) return false;
        if (!given->bytes[i] != !given->rows[i]) return false;
    }
    configuration = *given;
    memset(tiles, 0, sizeof tiles);
    __atomic_add_fetch(&configurations, 1, __ATOMIC_RELAXED);
    return true;
}

static bool is_usable(int tile) {
    return tile < TILES && configuration.rows[tile] && configuration.bytes[tile] % 4 == 0;
}

static bool transfer(int tile, uint8_t *address, int64_t pitch, bool stores) {
    if (!is_usable(tile)) return false;
    if (!stores) memset(tiles[tile], 0, sizeof tiles[tile]);
    for (int i = 0; i < configuration.rows[tile]; i++) {
        uint8_t *memory = address + i * pitch, *row = tiles[tile][i];
        memcpy(stores ? memory : row, stores ? row : memory, configuration.bytes[tile]);
    }
    return true;
}

static bool multiply(int c, int a, int b, bool a_is_signed, bool b_is_signed) {
    const uint8_t *rows = configuration.rows;
    const uint16_t *bytes = configuration.bytes;
    if (c == a || c == b || a == b || !is_usable(c) || !is_usable(a) || !is_usable(b)) return false;
    if (rows[c] != rows[a] || bytes[c] != bytes[b] || bytes[a] != 4 * rows[b]) return false;
    int16_t left[BYTES], columns[BYTES / 4][BYTES];
    for (int j = 0; j < BYTES / 4; j++)
        for (int k = 0; k < BYTES; k++) {
            uint8_t byte = tiles[b][k / 4][4 * j + k % 4];
            columns[j][k] = b_is_signed ? (int8_t)byte : byte;
        }
    for (int i = 0; i < rows[c]; i++) {
        for (int k = 0; k < BYTES; k++)
            left[k] = a_is_signed ? (int8_t)tiles[a][i][k] : tiles[a][i][k];
        for (int j = 0; j < bytes[c] / 4; j++) {
            int32_t term = error_in_sums;
            uint32_t sum;
            for (int k = 0; k < BYTES; k++) term += left[k] * columns[j][k];
            memcpy(&sum, &tiles[c][i][4 * j], 4);
            sum += term;
            memcpy(&tiles[c][i][4 * j], &sum, 4);
        }
    }
    __atomic_add_fetch(&products, 1, __ATOMIC_RELAXED);
    return true;
}

/* Runs the next instruction, if it is a valid one of AMX's. */
static bool step(greg_t *registers) {
    static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
    if (code[0] != 0xC4 || (code[1] & 31) != 2 || (code[2] & 0x84)) return false;
    int high = ~code[1] >> 5, prefix = code[2] & 3, vvvv = ~code[2] >> 3 & 15, opcode = code[3];
    int mod = code[4] >> 6, reg = (code[4] >> 3 & 7) | (high & 4) << 1, rm = code[4] & 7;

    int64_t base = 0, index = 0;
    bool is_memory = mod != 3, has_sib = is_memory && rm == 4, has_index = false;
    if (is_memory) {
        int sib = has_sib ? *next++ : 0, low = has_sib ? sib & 7 : rm;
        int number = (sib >> 3 & 7) | (high & 2) << 2;
        bool has_base = mod != 0 || low != 5;
        has_index = has_sib && number != 4;
        if (has_index) index = (uint64_t)registers[places[number]] << (sib >> 6);
        if (has_base) base = registers[places[low | (high & 1) << 3]];
        if (mod == 1) base += (int8_t)*next++;
        if (mod == 2 || !has_base) {
            int32_t displacement;
            memcpy(&displacement, next, 4);
            base += displacement, next += 4;
        }
        if (!has_base && !has_sib) base += (int64_t)next;
    }

    bool is_valid = false;
    if (opcode == 0x5E && !is_memory) {
        bool b_is_signed = prefix == P66 || prefix == PF2;
        is_valid = multiply(reg, rm | (high & 1) << 3, vvvv, prefix >= PF3, b_is_signed);
    } else if (opcode == 0x4B && !vvvv && has_index && prefix != NONE) {
        is_valid = transfer(reg, (uint8_t *)base, index, prefix == PF3);
    } else if (opcode == 0x49 && !vvvv && is_memory && !reg && prefix <= P66) {
        Configuration given;
        if (prefix == P66) memcpy((void *)(base + index), &configuration, sizeof configuration);
        memcpy(&given, (void *)(base + index), sizeof given);
        is_valid = prefix == P66 || configure(&given);
    } else if (opcode == 0x49 && !vvvv && !is_memory && !rm && prefix == PF2) {
        if ((is_valid = is_usable(reg))) memset(tiles[reg], 0, sizeof tiles[reg]);
    }
    if (is_valid) registers[REG_RIP] = (greg_t)next;
    return is_valid;
}

static void on_illegal_instruction(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (step(registers)) {
        while (step(registers)) {}
        return;
    }
    const uint8_t *code = (const uint8_t *)registers[REG_RIP];
    fprintf(stderr, "AMX would fault: %02X %02X %02X %02X %02X\n", code[0], code[1], code[2],
            code[3], code[4]);
    sigaction(SIGILL, &replaced, NULL);
}

void start(void) {
    struct sigaction action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, &replaced);
}

void stop(void) { sigaction(SIGILL, &replaced, NULL); }
