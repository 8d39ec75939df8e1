/* out[m, n] = left[m, k] x right, where right is [k / 2, n, 2]. m and n are multiples of 16, and k of 32. */
#include <immintrin.h>
#include <stdint.h>

void multiply(float *out, const uint16_t *left, const uint16_t *right, int m, int n, int k, int rows_of_right) {
    uint8_t config[64] = {1, [16] = 64, [18] = 64, [20] = 64, [48] = 16, [49] = 16, [50] = rows_of_right};
    __asm__ volatile("" :: "r"(config) : "memory");
    _tile_loadconfig(config);
    for (int row = 0; row < m; row += 16)
        for (int column = 0; column < n; column += 16) {
            _tile_zero(0);
            for (int depth = 0; depth < k; depth += 32) {
                _tile_loadd(1, left + row * k + depth, 2 * k);
                _tile_loadd(2, right + depth * n + 2 * column, 4 * n);
                _tile_dpbf16ps(0, 1, 2);
            }
            _tile_stored(0, out + row * n + column, 4 * n);
        }
    _tile_release();
}
