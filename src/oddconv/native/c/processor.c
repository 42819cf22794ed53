/* Whether this processor can run the kernels. The C itself is compiled for the plainest one of its architecture. */
#include "plans.h"

#if X86_LEVEL
#include <cpuid.h>

static int has(unsigned word, unsigned bits) { return (word & bits) == bits; }

const char *missing_instructions(void) {
    unsigned a, b, c = 0, d, extended = 0, newer = 0, saved = 0;
    __get_cpuid(0x80000001, &a, &b, &extended, &d);
    __get_cpuid_count(7, 0, &a, &newer, &b, &d);
    __get_cpuid(1, &a, &b, &c, &d);
    if (has(c, bit_OSXSAVE)) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* the registers that Linux saves */
    int v2 = has(c, bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT);
    int v3 = has(c, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) && has(newer, bit_AVX2 | bit_BMI | bit_BMI2) &&
             has(extended, bit_LZCNT) && has(saved, 0x6);
    int v4 = has(newer, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) && has(saved, 0xE0);
    if (!v2) return "SSE4.2, which is the least that oddconv builds for";
    if (X86_LEVEL >= 3 && !v3) return "AVX2; build with --target x86-64-v2";
    if (X86_LEVEL >= 4 && !v4) return "AVX-512; build with --target x86-64-v3";
    return NULL;
}
#else
const char *missing_instructions(void) { return NULL; /* every 64-bit Arm has NEON */ }
#endif
