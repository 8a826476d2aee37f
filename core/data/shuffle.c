#include "data/shuffle.h"

// SplitMix64.
static uint64_t next_bits(uint64_t *position) {
    uint64_t bits = *position += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

// Fisher and Yates. With 64 bits a draw, the remainder's bias is below 2^-33.
void dnn_shuffle(int32_t *entries, int64_t count, uint64_t key) {
    for (int64_t last = count - 1; last > 0; last--) {
        uint64_t other = next_bits(&key) % (uint64_t)(last + 1);
        int32_t entry = entries[last];
        entries[last] = entries[other];
        entries[other] = entry;
    }
}
