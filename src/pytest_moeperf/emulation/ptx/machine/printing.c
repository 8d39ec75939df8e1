// What a kernel says with printf and assert.
#include <stdio.h>

#include "machine.h"

static const char *string_at(Warp *warp, u32 lane, u64 address) {
    for (u64 end = address; *(char *)uncounted(warp, lane, end, 1);) end++;
    return (char *)address;
}

void ptx_fail_assertion(Warp *warp, u32 lane, u64 message) {
    ptx_fault("an assertion of the kernel failed: %s", string_at(warp, lane, message));
}

// The values lie one after the other, each aligned to its size. CUDA's printf returns how many it took.
u32 ptx_print(Warp *warp, u32 lane, u64 format, u64 values) {
    u32 count = 0;
    for (const char *rest = string_at(warp, lane, format); *rest;) {
        if (*rest != '%' || *++rest == '%') {
            putchar(*rest++);
            continue;
        }
        int length = strspn(rest, "#0- +.123456789hlz") + 1;
        char conversion = rest[length - 1], piece[32];
        if (!conversion || !strchr("cdiouxXpsaAeEfFgG", conversion) || length + 2 > sizeof piece)
            ptx_unknown("the format `%%%.*s` of printf,", length, rest);
        snprintf(piece, sizeof piece, "%%%.*s", length, rest);
        int is_double = strchr("aAeEfFgG", conversion) != NULL;
        u32 size = is_double || strpbrk(piece, "lzps") ? 8 : 4;
        values += -values % size;
        const void *value = uncounted(warp, lane, values, size);
        if (is_double) printf(piece, *(double *)value);
        else if (conversion == 's') printf(piece, *(u64 *)value ? string_at(warp, lane, *(u64 *)value) : "(null)");
        else if (size == 8) printf(piece, *(u64 *)value);
        else printf(piece, *(u32 *)value);
        rest += length, values += size, count++;
    }
    fflush(stdout);
    return count;
}
