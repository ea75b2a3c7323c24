// Starts every kernel. The vendor's header follows, `cuda.cuh` or `hip.cuh`, and then `prelude.cuh`. None includes anything.
//
// A "warp" is 32 consecutive lanes: a whole wave on most GPUs, and half of a 64-lane one. No exchange between lanes
// leaves its warp, so one kernel is right at both widths.

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
typedef float f32;
// A float with four bits of exponent and three of fraction, which `fp8.cuh` reads.
struct e4m3 { u8 bits; };
// Sixteen two-bit codes, each a weight plus one. Column 4s + b is in byte b at shift 2s, so one shift and mask gives
// four consecutive columns as bytes.
struct ternary { u32 codes; };
// Grouped codes, which `affine.cuh` describes.
struct affine;

#define DEVICE static __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define UNROLL _Pragma("unroll")

constexpr u32 WARP = 32;

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;
