// A malloc that can end each block at a guard page. Until it is told to, it hands everything on to glibc's.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

extern void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
extern void *__libc_memalign(size_t, size_t);
extern void __libc_free(void *);

// guarded_heap.py has the same layout, and fills it in.
struct {
    char *arena;
    // For each page of the arena that is a guard page, the size of the block before it.
    size_t *sizes;
    size_t page, pages, used_pages, padding;
    // So many more blocks may be live. Each takes a page, so a library that imports modules must not get them all.
    long budget, is_on, ran_out;
} moeperf_heap;
#define HEAP moeperf_heap
#define ADD(counter, amount) __atomic_fetch_add(&(counter), amount, __ATOMIC_RELAXED)

enum { USUAL_ALIGNMENT = 16 };
// It lies right before its block.
typedef struct {
    size_t size, pages;
} Header;

static int is_guarded(void *block) { return (uintptr_t)block - (uintptr_t)HEAP.arena < HEAP.pages * HEAP.page; }
static Header *header_of(void *block) { return (Header *)block - 1; }

// No page is used twice, so a block starts as zeros, and a guard page keeps the trace of a touch.
static void *guarded(size_t size, size_t alignment) {
    if (!HEAP.is_on || !size || size > HEAP.pages * HEAP.page / 16) return NULL;
    if (HEAP.budget <= 0) return HEAP.ran_out = 1, NULL;
    if (alignment > HEAP.page || alignment & (alignment - 1)) return NULL;
    if (alignment < USUAL_ALIGNMENT) alignment = USUAL_ALIGNMENT;
    size_t span = (size + HEAP.padding + alignment - 1) / alignment * alignment;
    size_t pages = (span + sizeof(Header) + HEAP.page - 1) / HEAP.page;
    size_t guard = ADD(HEAP.used_pages, pages + 1) + pages;
    if (guard >= HEAP.pages) return NULL;
    ADD(HEAP.budget, -1);
    HEAP.sizes[guard] = size;
    char *block = HEAP.arena + guard * HEAP.page - span;
    *header_of(block) = (Header){size, pages};
    return block;
}

void *malloc(size_t size) { return guarded(size, 1) ?: __libc_malloc(size); }
void *memalign(size_t alignment, size_t size) { return guarded(size, alignment) ?: __libc_memalign(alignment, size); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }

void *calloc(size_t count, size_t size) {
    size_t total;
    return (__builtin_mul_overflow(count, size, &total) ? NULL : guarded(total, 1)) ?: __libc_calloc(count, size);
}

int posix_memalign(void **result, size_t alignment, size_t size) {
    if (alignment < sizeof(void *) || alignment & (alignment - 1)) return EINVAL;
    void *block = memalign(alignment, size);
    if (block) *result = block;
    return block ? 0 : ENOMEM;
}

void free(void *block) {
    if (!is_guarded(block)) return __libc_free(block);
    Header *header = header_of(block);
    madvise((char *)header - (uintptr_t)header % HEAP.page, header->pages * HEAP.page, MADV_DONTNEED);
    ADD(HEAP.budget, 1);
}

void *realloc(void *block, size_t size) {
    if (!block) return malloc(size);
    if (!is_guarded(block)) return __libc_realloc(block, size);
    void *moved = size ? malloc(size) : NULL;
    if (moved) memcpy(moved, block, size < header_of(block)->size ? size : header_of(block)->size);
    if (moved || !size) free(block);
    return moved;
}

size_t malloc_usable_size(void *block) {
    static size_t (*of_glibc)(void *);
    if (is_guarded(block)) return header_of(block)->size;
    if (!of_glibc) of_glibc = dlsym(RTLD_NEXT, "malloc_usable_size");
    return of_glibc(block);
}
