/* Runs one use of tiles, named by its first argument, on the bytes of its standard input.
 *
 * It is written with the compiler's intrinsics and the assembler's mnemonics, and knows nothing of the emulator. So it
 * also runs on a CPU that has tiles.
 */
#define _GNU_SOURCE
#include <cpuid.h>
#include <dlfcn.h>
#include <errno.h>
#include <immintrin.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* Some versions of the intrinsics do not tell the compiler which memory they touch. */
#define FENCE __asm__ volatile("" ::: "memory")
#define IS(name) (!strcmp(task, name))

struct { uint8_t config[64], tiles[3][1024]; } in;
static uint8_t out[1024];
__thread uint8_t own_config[64], own_tile[1024];
static const char *task;

static void load_three(void) {
    _tile_loadd(0, in.tiles[0], 64);
    _tile_loadd(1, in.tiles[1], 64);
    _tile_stream_loadd(2, in.tiles[2], 64);
}

static void *product(void *unused) {
    load_three();
    if (IS("tdpbssd")) _tile_dpbssd(0, 1, 2);
    else if (IS("tdpbsud")) _tile_dpbsud(0, 1, 2);
    else if (IS("tdpbusd")) _tile_dpbusd(0, 1, 2);
    else if (IS("tdpbuud")) _tile_dpbuud(0, 1, 2);
    else if (IS("tdpbf16ps")) _tile_dpbf16ps(0, 1, 2);
    /* Older assemblers do not know this one. */
    else if (IS("tdpfp16ps")) __asm__ volatile(".byte 0xC4, 0xE2, 0x6B, 0x5C, 0xC1");
    _tile_stored(0, out, 64);
    FENCE;
    return unused;
}

static void *release(void *unused) {
    _tile_release();
    return unused;
}

static void in_thread(void *(*function)(void *)) {
    pthread_t thread;
    pthread_create(&thread, NULL, function, NULL);
    pthread_join(thread, NULL);
}

#define LOAD_WITH(base, index, displacement, scale)                                                                \
    if (IS("load " #base " " #index " " #displacement " " #scale))                                                 \
        __asm__ volatile("xchg %%rsi, %%" #base "; xchg %%rdi, %%" #index ";"                                      \
                         "tileloadd " #displacement "(%%" #base ", %%" #index ", " #scale "), %%tmm0;"             \
                         "xchg %%rdi, %%" #index "; xchg %%rsi, %%" #base                                          \
                         :: "S"(in.tiles[0] - (displacement)), "D"(64L / scale) : "memory");

/* Each of these leaves the first input tile in tmm0. */
static void load_by_address(void) {
    LOAD_WITH(rax, rcx, 0, 1) LOAD_WITH(rcx, rdx, 8, 2) LOAD_WITH(rdx, rbx, -128, 4) LOAD_WITH(rbx, rbp, 128, 8)
    LOAD_WITH(rbp, rax, 0, 1) LOAD_WITH(rsi, r8, -70000, 2) LOAD_WITH(r8, rdi, 70000, 4) LOAD_WITH(r9, r10, 127, 8)
    LOAD_WITH(r10, r9, 0, 1) LOAD_WITH(r11, r12, 0, 2) LOAD_WITH(r12, r11, 0, 4) LOAD_WITH(r13, r14, 0, 8)
    LOAD_WITH(r14, r13, 1, 1) LOAD_WITH(r15, rax, 300, 1) LOAD_WITH(rax, r15, -1, 1)
    if (IS("load rsp"))
        __asm__ volatile("sub $1280, %%rsp; mov %%rsp, %%rdi; rep movsb; tileloadd (%%rsp, %2), %%tmm0; add $1280, %%rsp"
                         :: "S"(in.tiles[0]), "c"(1024L), "d"(64L) : "rdi", "memory");
    if (IS("load without base")) __asm__ volatile("tileloadd in+64(, %0, 8), %%tmm0" :: "r"(8L) : "memory");
    if (IS("load with 32 bits"))
        __asm__ volatile("tileloadd (%k0, %k1), %%tmm0" :: "r"(in.tiles[0] + (5L << 32)), "r"(64 + (1L << 40)) : "memory");
    if (IS("load padded")) __asm__ volatile(".byte 0x2E, 0x3E; tileloadd (%0, %1), %%tmm0" :: "r"(in.tiles[0]), "r"(64L));
    if (IS("load through fs")) {
        memcpy(own_tile, in.tiles[0], 1024);
        __asm__ volatile("tileloadd %%fs:own_tile@tpoff(, %0), %%tmm0" :: "r"(64L) : "memory");
    }
    if (IS("load through gs")) {
        syscall(SYS_arch_prctl, 0x1001, &in);
        __asm__ volatile("tileloadd %%gs:64(, %0), %%tmm0" :: "r"(64L) : "memory");
    }
    if (IS("load backwards")) _tile_loadd(0, in.tiles[0] + 960, -64);
    if (IS("load one row")) __asm__ volatile("tileloadd (%0), %%tmm0" :: "r"(in.tiles[0]) : "memory");
    _tile_stored(0, out, 64);
}

static void configure_by_address(void) {
    _tile_release();
    memcpy(own_config, in.config, 64);
    FENCE;
    if (IS("config rip")) __asm__ volatile("ldtilecfg in(%rip)");
    if (IS("config absolute")) __asm__ volatile("ldtilecfg in");
    if (IS("config indexed")) __asm__ volatile("ldtilecfg 16(%0, %1, 4)" :: "r"(in.config - 416), "r"(100L));
    if (IS("config r13")) __asm__ volatile("mov %0, %%r13; ldtilecfg (%%r13)" :: "r"(in.config) : "r13");
    if (IS("config through fs")) __asm__ volatile("ldtilecfg %fs:own_config@tpoff");
    __asm__ volatile("sttilecfg 8(%0, %1, 2)" :: "r"(out - 208), "r"(100L) : "memory");
}

/* Runs machine code, with rdi at the first input tile, rsi at 64 and rdx at the output. It ends its page. */
static void run_code(const char *hex) {
    size_t size = strlen(hex) / 2;
    uint8_t *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *code = pages + 4095 - size;
    munmap(pages + 4096, 4096);
    for (size_t each = 0; each < size; each++) sscanf(hex + 2 * each, "%2hhx", code + each);
    code[size] = 0xC3;
    ((void (*)(void *, long, void *))code)(in.tiles[0], 64, out);
}

static void note_signal(int number) {
    fprintf(stderr, "caught %d\n", number);
}

static void catch_signals(void) {
    struct sigaction seen, once = {.sa_handler = note_signal, .sa_flags = SA_RESETHAND};
    sigset_t all;
    sigfillset(&all);
    if (getenv("CATCH")) {
        signal(SIGILL, SIG_IGN);
        sigaction(SIGILL, &once, &seen);
        if (seen.sa_handler != SIG_IGN || signal(SIGSEGV, note_signal) != SIG_DFL) exit(3);
        sigaction(SIGSEGV, &once, NULL);
        if (!vfork()) _exit(signal(SIGILL, SIG_DFL) == SIG_ERR);
    }
    if (getenv("BLOCK")) sigprocmask(SIG_BLOCK, &all, NULL);
}

static long raw_arch_prctl(long code, long argument) {
    long result;
    __asm__ volatile("syscall" : "=a"(result) : "a"(SYS_arch_prctl), "D"(code), "S"(argument) : "rcx", "r11", "memory");
    return result;
}

static void ask_linux(void) {
    int64_t *answers = (int64_t *)out;
    int raw = IS("ask raw");
    long (*ask)(long, long) = raw ? raw_arch_prctl : NULL;
#define ASK(code, argument) (raw ? ask(code, (long)(argument)) : syscall(SYS_arch_prctl, code, argument) ? -errno : 0)
    ASK(0x1021, answers);
    answers[3] = ASK(0x1023, 17);
    ASK(0x1022, answers + 1);
    answers[4] = ASK(0x1023, 18);
    ASK(0x1022, answers + 2);
    answers[5] = syscall(SYS_close, -1) == -1 ? errno : 0;
    /* Any other call goes through with all six arguments. */
    long file = memfd_create("", 0);
    if (pwrite(file, "E", 1, 4096) == 1)
        answers[6] = *(char *)syscall(SYS_mmap, NULL, 4096L, (long)PROT_READ, (long)MAP_PRIVATE, file, 4096L);
    answers[7] = ASK(0x1FFF, 0);
}

static void ask_cpuid(void) {
    uint32_t *answers = (uint32_t *)out, asked[][2] = {{0, 0}, {7, 0}, {7, 1}, {0x1D, 0}, {0x1D, 1}, {0x1E, 0}, {1, 0}};
    for (int each = 0; each < 7; each++, answers += 4)
        __cpuid_count(asked[each][0], asked[each][1], answers[0], answers[1], answers[2], answers[3]);
}

int main(int count, char **arguments) {
    task = arguments[1];
    if (fread(&in, 1, sizeof in, stdin) != sizeof in) return 2;
    memset(out, 0xEE, sizeof out);
    catch_signals();
    if (!getenv("DO_NOT_ASK") && strncmp(task, "ask", 3) && syscall(SYS_arch_prctl, 0x1023, 18)) return 4;
    FENCE;
    _tile_loadconfig(in.config);
    /* Tiles ignore the rounding mode, which is set to round up here. */
    _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_UP);
    if (!strncmp(task, "tdp", 3)) getenv("THREAD") ? in_thread(product) : (void)product(NULL);
    else if (!strncmp(task, "load", 4)) load_by_address();
    else if (!strncmp(task, "config", 6)) configure_by_address();
    else if (IS("ask") || IS("ask raw")) ask_linux();
    else if (IS("ask cpuid")) ask_cpuid();
    else if (IS("code")) run_code(arguments[count - 1]);
    else if (IS("send")) raise(atoi(arguments[count - 1]));
    else if (IS("stray load")) _tile_loadd(0, (void *)4096, 64);
    else if (IS("other thread") || IS("fork")) {
        load_three();
        if (IS("other thread")) in_thread(release);
        else if (fork()) _exit(wait(NULL) < 0);
        _tile_stored(0, out, 64);
    }
    FENCE;
    const char **names = dlsym(RTLD_DEFAULT, "moeperf_amx_names");
    uint64_t *counts = dlsym(RTLD_DEFAULT, "moeperf_amx_counts");
    for (int kind = 0; names && names[kind]; kind++)
        if (counts[kind]) fprintf(stderr, "%s=%lu ", names[kind], counts[kind]);
    fwrite(out, 1, sizeof out, stdout);
    return _mm_getcsr() >> 6 != (_MM_MASK_MASK | _MM_ROUND_UP) >> 6;
}
