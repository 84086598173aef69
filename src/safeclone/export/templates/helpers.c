/* Reads the exponent's bits, so that no compiler option can remove the check. */
static inline int allFinite(const float *x, int count) {
    int broken = 0;
    for (int i = 0; i < count; ++i) {
        union { float value; uint32_t bits; } item;
        item.value = x[i];
        broken |= (item.bits & 0x7f800000u) == 0x7f800000u;
    }
    return !broken;
}

/* The lesser value. Unlike fminf, it does not hide a NaN. */
static inline float smaller(float a, float b) { return (a < b) | (a != a) ? a : b; }

/* The greater value. Unlike fmaxf, it does not hide a NaN. */
static inline float larger(float a, float b) { return (a > b) | (a != a) ? a : b; }

static inline float square(float x) { return x * x; }

/* A position in a table for any x, NaN included. */
static inline int place(float x, int last) {
    const float above = x > 0.0f ? x : 0.0f;
    return (int)(above < (float)last ? above : (float)last);
}

/* a if `which` is not 0, or else b. With a mask in place of a branch, loops over it vectorise. */
static inline float choose(float which, float a, float b) {
    union { float value; uint32_t bits; } first, second;
    const uint32_t mask = 0u - (uint32_t)(which != 0.0f);
    first.value = a;
    second.value = b;
    first.bits = (first.bits & mask) | (second.bits & ~mask);
    return first.value;
}

/* tanh within 4e-7, with no branch or call: the minimax ratio of polynomials for |x| up to 9. */
static inline float squash(float x) {
    const float s = x * x;
    const float top =
        (((1.34195846e-08f * s + 2.0661093e-05f) * s + 0.003498986f) * s + 0.13383971f) * s + 1.0f;
    const float bottom =
        (((7.8046327e-07f * s + 0.00032910216f) * s + 0.025890168f) * s + 0.46717292f) * s + 1.0f;
    const float ratio = x * top / bottom;
    return choose((float)((s > 81.0f) | (fabsf(ratio) > 1.0f)), copysignf(1.0f, x), ratio);
}
