// From a pixel's number in a batch to its image, row and column. The images' size is an argument
// and not a constant, so that a net that trains at many sizes compiles its kernels once.
#pragma once

#include "cuda/kernels/arguments.h"

inline unsigned quotient(unsigned number, const gpu_divisor &by) {
    return (unsigned long long)number * by.multiplier >> by.shift;
}

// One image has fewer than 2^31 pixels. So has the batch, unless `Number` has 64 bits.
template <class Number> struct Coordinates {
    Number image = 0;
    unsigned y, x;

    Coordinates(const gpu_plane &plane, Number number) {
        if constexpr (sizeof number > 4) {
            const unsigned each = plane.down.value * plane.across.value;
            image = number / each, number %= each;
        }
        const unsigned line = quotient(number, plane.across), images = quotient(line, plane.down);
        image += images;
        y = line - images * plane.down.value, x = number - line * plane.across.value;
    }
};
