/* AMX tiles for an x86-64 CPU that has none. Linux loads this library first, through LD_PRELOAD.
 *
 * On such a CPU a tile instruction raises SIGILL. Our handler decodes the instruction, carries it out on tiles that it
 * keeps for each thread, and steps over it. All other code runs natively. The instructions, and the rules by which
 * silicon refuses them, follow volume 2 of Intel's Software Developer's Manual.
 *
 * A program must also believe that it has tiles, so the library answers two questions: arch_prctl, by which a program
 * asks Linux for them, and CPUID, if MOEPERF_AMX_CPUID is set.
 */
#define _GNU_SOURCE
#include <cpuid.h>
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>
#include <xmmintrin.h>

/* ---- The state that the hardware would hold ---- */

enum { TILES = 8, MAX_ROWS = 16, MAX_BYTES = 64, LANES = 16 };

/* The 64 bytes that ldtilecfg reads. Palette 0 means that the tiles are not configured. */
typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} Config;

typedef union {
    uint8_t u8[MAX_BYTES];
    uint16_t u16[2 * LANES];
    uint32_t u32[LANES];
    float f32[LANES];
} Row;

/* Any other model of thread-local storage may allocate on first use, which a signal handler must not do. */
#define PER_THREAD static __thread __attribute__((tls_model("initial-exec")))
PER_THREAD Config config;
PER_THREAD Row tiles[TILES][MAX_ROWS];
/* Linux grants tiles to a whole process. */
static volatile bool permitted;

/* The kinds from TILEZERO on touch the tiles' data, and only they need Linux's permission. */
typedef enum {
    LDTILECFG, STTILECFG, TILERELEASE, TILEZERO, TILELOADD, TILELOADDT1, TILESTORED,
    TDPBUUD, TDPBUSD, TDPBSUD, TDPBSSD, TDPBF16PS, TDPFP16PS, NO_TILE_INSTRUCTION
} Kind;

/* The worker reads these two, up to the name that is null. */
const char *const moeperf_amx_names[NO_TILE_INSTRUCTION + 1] = {
    "ldtilecfg", "sttilecfg", "tilerelease", "tilezero", "tileloadd", "tileloaddt1", "tilestored",
    "tdpbuud", "tdpbusd", "tdpbsud", "tdpbssd", "tdpbf16ps", "tdpfp16ps",
};
uint64_t moeperf_amx_counts[NO_TILE_INSTRUCTION];

enum { GET_GS = 0x1004, GET_FS = 0x1003, SET_CPUID = 0x1012 };
enum { GET_SUPPORTED = 0x1021, GET_PERMITTED = 0x1022, REQUEST = 0x1023, TILE_CONFIG = 17, TILE_DATA = 18 };

static long real_syscall(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

static long real_arch_prctl(long code, long argument) {
    return real_syscall(SYS_arch_prctl, code, argument, 0, 0, 0, 0);
}

/* ---- Decoding ---- */

typedef struct {
    Kind kind;
    /* A matmul adds left x right to `tile`. The other instructions name one tile at most. */
    int tile, left, right;
    /* Row r of a load or a store is at segment + ((offset + r * stride) & address_mask). */
    uint64_t segment, offset, stride, address_mask;
    const uint8_t *end;
} Instruction;

static uint64_t general_register(const greg_t *registers, int number) {
    static const int places[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                   REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    return registers[places[number]];
}

/* Reads ModRM and what follows it. The scaled index goes into `stride`. */
static void decode_address(Instruction *decoded, const uint8_t *code, int index_high, int base_high,
                           const greg_t *registers) {
    int mod = *code >> 6, base = *code & 7;
    bool has_sib = base == 4;
    code++;
    if (has_sib) {
        int index = (*code >> 3 & 7) | index_high;
        if (index != 4) decoded->stride = general_register(registers, index) << (*code >> 6);
        base = *code++ & 7;
    }
    bool has_base = mod != 0 || base != 5;
    if (has_base) decoded->offset = general_register(registers, base | base_high);
    if (mod == 1) decoded->offset += (int8_t)*code++;
    if (mod == 2 || !has_base) {
        int32_t displacement;
        memcpy(&displacement, code, 4);
        decoded->offset += displacement;
        code += 4;
    }
    if (!has_base && !has_sib) decoded->offset += (uint64_t)code;
    decoded->end = code;
}

/* `variant` is the prefix's field pp, which stands for no prefix, 66, F3 or F2. */
static Kind kind_of(int opcode, int variant, uint8_t modrm) {
    bool in_memory = modrm < 0xC0;
    switch (opcode) {
    case 0x49:
        if (in_memory && variant < 2 && !(modrm & 0x38)) return variant ? STTILECFG : LDTILECFG;
        if (modrm == 0xC0 && variant == 0) return TILERELEASE;
        if (!in_memory && variant == 3 && !(modrm & 7)) return TILEZERO;
        break;
    case 0x4B:
        if (in_memory && variant && (modrm & 7) == 4) return (Kind[]){TILELOADDT1, TILESTORED, TILELOADD}[variant - 1];
        break;
    case 0x5C:
        if (!in_memory && variant >= 2) return TDPBF16PS + variant - 2;
        break;
    case 0x5E:
        if (!in_memory) return TDPBUUD + variant;
    }
    return NO_TILE_INSTRUCTION;
}

/* No byte is read unless those before it show that it belongs to the instruction, since the page may end there. */
static Instruction decode(const greg_t *registers) {
    const uint8_t *code = (const uint8_t *)registers[REG_RIP];
    Instruction decoded = {.kind = NO_TILE_INSTRUCTION, .address_mask = UINT64_MAX};
    for (;; code++) {
        if (*code == 0x64 || *code == 0x65) real_arch_prctl(*code == 0x64 ? GET_FS : GET_GS, (long)&decoded.segment);
        else if (*code == 0x67) decoded.address_mask = UINT32_MAX;
        /* The other four segment prefixes mean nothing in 64-bit code, and assemblers pad with them. */
        else if ((*code & 0xE7) != 0x26) break;
    }
    /* A tile instruction has a three-byte VEX prefix, for opcode map 0F38, with the bits W and L clear. */
    if (code[0] != 0xC4 || (code[1] & 0x1F) != 2 || code[2] & 0x84) return decoded;
    int extensions = ~code[1], modrm = code[4];
    Kind kind = kind_of(code[3], code[2] & 3, modrm);
    decoded.tile = (modrm >> 3 & 7) | (extensions >> 4 & 8);
    decoded.left = (modrm & 7) | (extensions >> 2 & 8);
    decoded.right = ~code[2] >> 3 & 15;
    if (kind == NO_TILE_INSTRUCTION || (decoded.right && kind < TDPBUUD)) return decoded;
    decoded.kind = kind;
    decoded.end = code + 5;
    if (modrm < 0xC0) decode_address(&decoded, code + 4, extensions >> 3 & 8, extensions >> 2 & 8, registers);
    return decoded;
}

/* For a configuration the scaled index is part of the address, as usual, so it lies where row 1 would. */
static void *row_address(const Instruction *in, int row) {
    return (void *)(in->segment + ((in->offset + row * in->stride) & in->address_mask));
}

/* ---- What silicon refuses ---- */

/* The worker's parent looks for this line, and puts it in the test's failure. Always returns false. */
__attribute__((format(printf, 2, 3))) static bool refuse(const Instruction *in, const char *format, ...) {
    char rule[200];
    va_list values;
    va_start(values, format);
    vsnprintf(rule, sizeof rule, format, values);
    va_end(values);
    dprintf(STDERR_FILENO, "\nAMX emulator: %s is refused, because %s\n", moeperf_amx_names[in->kind], rule);
    return false;
}

static bool config_is_legal(const Instruction *in, const Config *wanted) {
    if (wanted->palette == 0) return true;
    if (wanted->palette != 1) return refuse(in, "its palette is %d, and only 0 and 1 exist", wanted->palette);
    for (int byte = 0; byte < 14; byte++)
        if (wanted->reserved[byte]) return refuse(in, "its reserved byte %d is not zero", byte + 2);
    for (int tile = 0; tile < 16; tile++) {
        int rows = wanted->rows[tile], bytes = wanted->bytes[tile];
        if (tile >= TILES && (rows || bytes)) return refuse(in, "it shapes tile %d, and the last is tmm7", tile);
        if (rows > MAX_ROWS || bytes > MAX_BYTES)
            return refuse(in, "tmm%d has %d rows of %d bytes, and the limit is 16 of 64", tile, rows, bytes);
        if (!rows != !bytes)
            return refuse(in, "tmm%d has %d rows of %d bytes, and both or neither must be zero", tile, rows, bytes);
    }
    return true;
}

static bool tile_is_legal(const Instruction *in, int tile) {
    if (tile >= TILES) return refuse(in, "there is no tmm%d", tile);
    if (!config.rows[tile]) return refuse(in, "tmm%d is not configured: ldtilecfg gave it no rows", tile);
    if (config.bytes[tile] % 4 && in->kind != TILEZERO)
        return refuse(in, "a row of tmm%d has %d bytes, which is no multiple of 4", tile, config.bytes[tile]);
    return true;
}

static bool matmul_is_legal(const Instruction *in) {
    int sum = in->tile, left = in->left, right = in->right;
    if (sum == left || sum == right || left == right)
        return refuse(in, "it names the same tile twice, in tmm%d, tmm%d and tmm%d", sum, left, right);
    if (!tile_is_legal(in, left) || !tile_is_legal(in, right)) return false;
    if (config.rows[sum] != config.rows[left])
        return refuse(in, "the shapes do not match: tmm%d has %d rows, and tmm%d has %d",
                      sum, config.rows[sum], left, config.rows[left]);
    if (config.bytes[sum] != config.bytes[right])
        return refuse(in, "the shapes do not match: a row of tmm%d has %d bytes, and one of tmm%d has %d",
                      sum, config.bytes[sum], right, config.bytes[right]);
    if (config.bytes[left] / 4 != config.rows[right])
        return refuse(in, "the shapes do not match: the %d bytes in a row of tmm%d need %d rows in tmm%d, not %d",
                      config.bytes[left], left, config.bytes[left] / 4, right, config.rows[right]);
    return true;
}

static bool is_legal(const Instruction *in) {
    if (in->kind == LDTILECFG) {
        Config wanted;
        memcpy(&wanted, row_address(in, 1), sizeof wanted);
        return config_is_legal(in, &wanted);
    }
    if (in->kind < TILEZERO) return true;
    if (!permitted)
        return refuse(in, "the process has not asked Linux for permission to use tiles, "
                          "with arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)");
    if (!config.palette) return refuse(in, "this thread's tiles are not configured: ldtilecfg must come first");
    if (!tile_is_legal(in, in->tile)) return false;
    if (in->kind >= TDPBUUD) return matmul_is_legal(in);
    if (in->kind != TILEZERO && config.start_row >= config.rows[in->tile])
        return refuse(in, "the start row, %d, is past the last row of tmm%d", config.start_row, in->tile);
    return true;
}

/* ---- Carrying instructions out ----
 *
 * Matmuls compute all 16 lanes of a row, which lets the compiler vectorize them. Lanes past a tile's width are never
 * stored, and never reach a lane within it.
 */

static void multiply_integers(const Instruction *in) {
    bool left_signed = in->kind >= TDPBSUD, right_signed = in->kind == TDPBUSD || in->kind == TDPBSSD;
    int depth = config.bytes[in->left];
    int32_t right[MAX_BYTES][LANES];
    for (int k = 0; k < depth; k++)
        for (int lane = 0; lane < LANES; lane++) {
            uint8_t byte = tiles[in->right][k / 4].u32[lane] >> k % 4 * 8;
            right[k][lane] = right_signed ? (int8_t)byte : byte;
        }
    for (int row = 0; row < config.rows[in->tile]; row++) {
        Row sums = tiles[in->tile][row];
        for (int k = 0; k < depth; k++) {
            uint8_t byte = tiles[in->left][row].u8[k];
            int32_t left = left_signed ? (int8_t)byte : byte;
            /* The sums are unsigned, so that they wrap around as the hardware's do. */
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) sums.u32[lane] += left * right[k][lane];
        }
        tiles[in->tile][row] = sums;
    }
}

static float from_bits(uint32_t bits) {
    return (union { uint32_t bits; float value; }){bits}.value;
}

static float from_fp16(uint16_t half) {
    uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
    float normal = from_bits((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
    float size = exponent ? normal : fraction * 0x1p-24f;
    return half >> 15 ? -size : size;
}

static float widened(const Instruction *in, uint16_t half) {
    return in->kind == TDPFP16PS ? from_fp16(half) : from_bits((uint32_t)half << 16);
}

/* Even and odd elements of K have sums of their own, which meet at the end. */
static void multiply_floats(const Instruction *in) {
    int depth = config.bytes[in->left] / 2;
    float right[2 * LANES][LANES];
    for (int k = 0; k < depth; k++)
        for (int lane = 0; lane < LANES; lane++)
            right[k][lane] = widened(in, tiles[in->right][k / 2].u32[lane] >> k % 2 * 16);
    for (int row = 0; row < config.rows[in->tile]; row++) {
        float even[LANES] = {0}, odd[LANES] = {0};
        for (int k = 0; k < depth; k += 2) {
            const uint16_t *pair = tiles[in->left][row].u16 + k;
            float first = widened(in, pair[0]), second = widened(in, pair[1]);
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                even[lane] = fmaf(first, right[k][lane], even[lane]);
                odd[lane] = fmaf(second, right[k + 1][lane], odd[lane]);
            }
        }
        for (int lane = 0; lane < LANES; lane++) tiles[in->tile][row].f32[lane] += even[lane] + odd[lane];
    }
}

static void execute(const Instruction *in) {
    switch (in->kind) {
    case STTILECFG:
        memcpy(row_address(in, 1), &config, sizeof config);
        return;
    case LDTILECFG:
    case TILERELEASE:
        if (in->kind == LDTILECFG) memcpy(&config, row_address(in, 1), sizeof config);
        if (in->kind == TILERELEASE || !config.palette) config = (Config){0};
        memset(tiles, 0, sizeof tiles);
        return;
    case TILEZERO:
        memset(tiles[in->tile], 0, sizeof tiles[0]);
        break;
    case TILELOADD:
    case TILELOADDT1:
        for (int row = config.start_row; row < config.rows[in->tile]; row++)
            memcpy(&tiles[in->tile][row], row_address(in, row), config.bytes[in->tile]);
        break;
    case TILESTORED:
        for (int row = config.start_row; row < config.rows[in->tile]; row++)
            memcpy(row_address(in, row), &tiles[in->tile][row], config.bytes[in->tile]);
        break;
    case TDPBF16PS:
    case TDPFP16PS:
        multiply_floats(in);
        break;
    default:
        multiply_integers(in);
    }
    config.start_row = 0;
}

/* ---- Signals ----
 *
 * Our three handlers must stay installed and unblocked. What the program asks for is noted instead, and it gets every
 * signal that is not meant for us.
 */

static const int OURS[] = {SIGILL, SIGSEGV, SIGSYS};
static struct sigaction programs_actions[NSIG];
static int (*real_sigaction)(int, const struct sigaction *, struct sigaction *);
static bool answers_cpuid;
static pid_t own_process;

static bool is_ours(int number) {
    return number == OURS[0] || number == OURS[1] || number == OURS[2];
}

static void pass_on(int number, siginfo_t *info, void *context) {
    struct sigaction action = programs_actions[number];
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
        real_sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        raise(number);
        return;
    }
    if (action.sa_flags & SA_RESETHAND) programs_actions[number].sa_handler = SIG_DFL;
    /* A handler that takes one argument ignores the other two. */
    action.sa_sigaction(number, info, context);
}

static void on_illegal_instruction(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    Instruction in = decode(registers);
    /* A code that is not positive means that a program sent the signal. */
    if (info->si_code <= 0 || in.kind == NO_TILE_INSTRUCTION) return pass_on(number, info, context);
    /* Tiles round to nearest and take subnormal numbers for zero. Linux restores the program's mode as we return. */
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | 0x40);
    /* A trap costs more than an instruction, so those that follow one another share it. */
    for (; in.kind != NO_TILE_INSTRUCTION; in = decode(registers)) {
        /* A bad configuration is a general protection fault, which Linux reports as SIGSEGV. */
        if (!is_legal(&in)) return pass_on(in.kind == LDTILECFG ? SIGSEGV : SIGILL, info, context);
        execute(&in);
        __atomic_add_fetch(&moeperf_amx_counts[in.kind], 1, __ATOMIC_RELAXED);
        registers[REG_RIP] = (greg_t)in.end;
    }
}

/* The answers are those of a Sapphire Rapids Xeon, as far as tiles go. */
static void answer_cpuid(greg_t *registers) {
    uint32_t leaf = registers[REG_RAX], part = registers[REG_RCX], a = 0, b = 0, c = 0, d = 0;
    real_arch_prctl(SET_CPUID, 1);
    if (leaf > 0x1E || leaf <= __get_cpuid_max(0, NULL)) __cpuid_count(leaf, part, a, b, c, d);
    real_arch_prctl(SET_CPUID, 0);
    if (leaf == 0 && a < 0x1E) a = 0x1E;
    /* Bits 22, 24 and 25 are AMX. oneDNN wants AVX512-FP16 (23) and AVX-VNNI (4) too, which we do not emulate. */
    if (leaf == 7 && part == 0) d |= 0xF << 22;
    if (leaf == 7 && part == 1) a |= 1 << 4;
    if (leaf == 0x1D && part == 0) a = 1;
    if (leaf == 0x1D && part == 1) a = 1024 << 16 | 8192, b = TILES << 16 | MAX_BYTES, c = MAX_ROWS;
    if (leaf == 0x1E && part == 0) b = MAX_BYTES << 8 | MAX_ROWS;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

static void on_segmentation_fault(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP];
    /* After any other kind of fault, the instruction itself may be unreadable. */
    if (answers_cpuid && info->si_code == SI_KERNEL && code[0] == 0x0F && code[1] == 0xA2) answer_cpuid(registers);
    else pass_on(number, info, context);
}

static bool is_about_tiles(long call, long code) {
    return call == SYS_arch_prctl && code >= GET_SUPPORTED && code <= REQUEST;
}

/* Returns what the system call would. */
static long answer_arch_prctl(long code, long argument) {
    if (code == REQUEST) {
        if (argument != TILE_DATA) return -EOPNOTSUPP;
        permitted = true;
        return 0;
    }
    uint32_t low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    bool with_data = permitted || code == GET_SUPPORTED;
    *(uint64_t *)argument = (low & ~(1 << TILE_DATA)) | 1 << TILE_CONFIG | with_data << TILE_DATA;
    return 0;
}

static void on_filtered_call(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code <= 0 || !is_about_tiles(info->si_syscall, registers[REG_RDI])) pass_on(number, info, context);
    else registers[REG_RAX] = answer_arch_prctl(registers[REG_RDI], registers[REG_RSI]);
}

/* This catches the programs that ask without our `syscall`, as with inline assembly. A sandbox may forbid it. */
static void filter_arch_prctl(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_arch_prctl, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, GET_SUPPORTED, 0, 2),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, REQUEST, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof steps / sizeof *steps, steps});
}

/* A child keeps the configuration and the permission, as it does under Linux, but not the tiles' data. */
static void after_fork(void) {
    own_process = getpid();
    memset(tiles, 0, sizeof tiles);
}

/* Another library's constructor may reach `sigaction` before this one has run. */
__attribute__((constructor)) static void start(void) {
    if (real_sigaction) return;
    real_sigaction = dlsym(RTLD_NEXT, "sigaction");
    own_process = getpid();
    void (*handlers[])(int, siginfo_t *, void *) = {on_illegal_instruction, on_segmentation_fault, on_filtered_call};
    for (int index = 0; index < 3; index++) {
        /* A stack that has overflowed can be reported only from another stack. */
        int flags = SA_SIGINFO | SA_NODEFER | (OURS[index] == SIGSEGV ? SA_ONSTACK : 0);
        struct sigaction action = {.sa_sigaction = handlers[index], .sa_flags = flags};
        real_sigaction(OURS[index], &action, &programs_actions[OURS[index]]);
    }
    pthread_atfork(NULL, NULL, after_fork);
    filter_arch_prctl();
    /* From here on CPUID raises SIGSEGV, in this thread and those that descend from it. */
    answers_cpuid = getenv("MOEPERF_AMX_CPUID") && real_arch_prctl(SET_CPUID, 0) == 0;
}

/* ---- Functions of the C library that we stand in for ---- */

long syscall(long call, ...) {
    long given[6];
    va_list values;
    va_start(values, call);
    for (int index = 0; index < 6; index++) given[index] = va_arg(values, long);
    va_end(values);
    /* Callers often pass ints, which leave the upper half of a register undefined. */
    int code = given[0];
    long result = is_about_tiles((int)call, code)
                      ? answer_arch_prctl(code, code == REQUEST ? (int)given[1] : given[1])
                      : real_syscall(call, given[0], given[1], given[2], given[3], given[4], given[5]);
    if (result >= 0 || result < -4095) return result;
    errno = -result;
    return -1;
}

int sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
    start();
    if (!is_ours(number)) return real_sigaction(number, action, previous);
    struct sigaction before = programs_actions[number];
    /* A child of vfork shares our memory, and resets its handlers before it starts another program. */
    if (action && getpid() == own_process) programs_actions[number] = *action;
    if (previous) *previous = before;
    return 0;
}

sighandler_t signal(int number, sighandler_t handler) {
    struct sigaction before, action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    return sigaction(number, &action, &before) ? SIG_ERR : before.sa_handler;
}

/* Thread pools often block every signal, and Linux kills a thread that traps with the signal blocked. */
int pthread_sigmask(int how, const sigset_t *wanted, sigset_t *previous) {
    int (*real)(int, const sigset_t *, sigset_t *) = dlsym(RTLD_NEXT, "pthread_sigmask");
    if (!wanted) return real(how, NULL, previous);
    sigset_t mask = *wanted;
    for (int index = 0; index < 3; index++) sigdelset(&mask, OURS[index]);
    return real(how, &mask, previous);
}

int sigprocmask(int how, const sigset_t *wanted, sigset_t *previous) {
    int error = pthread_sigmask(how, wanted, previous);
    if (error) errno = error;
    return error ? -1 : 0;
}

typedef struct {
    void *(*function)(void *), *argument;
    Config config;
} NewThread;

static void *run_thread(void *allocated) {
    NewThread thread = *(NewThread *)allocated;
    free(allocated);
    config = thread.config;
    return thread.function(thread.argument);
}

/* A new thread starts with its creator's configuration. */
int pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*function)(void *), void *argument) {
    int (*real)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *) = dlsym(RTLD_NEXT, "pthread_create");
    NewThread *thread = malloc(sizeof *thread);
    if (!thread) return EAGAIN;
    *thread = (NewThread){function, argument, config};
    int error = real(id, attributes, run_thread, thread);
    if (error) free(thread);
    return error;
}
