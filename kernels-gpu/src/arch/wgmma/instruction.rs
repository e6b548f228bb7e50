//! The text of `wgmma`, which spells out every register of the sums.

use seq_macro::seq;

use super::{Descriptor, Element, Format, Left};

pub fn wgmma<T: Element, const N: usize, const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(
    sums: &mut [u32; N],
    a: Left,
    b: Descriptor,
    add: bool,
) {
    macro_rules! emit {
        ($n:literal, $count:literal, $types:literal, $text:literal, $($operands:tt)*) => {
            seq!(I in 1..$count {
                collective!(
                    "{{ .reg .pred add; setp.ne.b32 add, {add}, 0;",
                    concat!("wgmma.mma_async.sync.aligned.m64n", $n, $types, " {{{0}", #(", {", I, "}",)* "}},"),
                    $text,
                    "}}",
                    inout(reg32) sums[0],
                    #(inout(reg32) sums[I],)*
                    b = in(reg64) b.bits(),
                    add = in(reg32) u32::from(add),
                    $($operands)*
                )
            })
        };
    }
    macro_rules! float {
        ($n:literal, $count:literal, $types:literal) => {
            match a {
                Left::Shared(a) => emit!($n, $count, $types, "{a}, {b}, add, 1, 1, {a_mn_major}, {b_mn_major};",
                    a = in(reg64) a.bits(), a_mn_major = const A_MN_MAJOR as u32, b_mn_major = const B_MN_MAJOR as u32),
                Left::Registers(a) => emit!($n, $count, $types, "{{{a0}, {a1}, {a2}, {a3}}}, {b}, add, 1, 1, {b_mn_major};",
                    a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3],
                    b_mn_major = const B_MN_MAJOR as u32),
            }
        };
    }
    macro_rules! widths {
        ($($n:literal: $count:literal),*) => {
            match (N, T::FORMAT, a) {
                $(
                    ($n, Format::Bf16, _) => float!($n, $count, "k16.f32.bf16.bf16"),
                    ($n, Format::F16, _) => float!($n, $count, "k16.f32.f16.f16"),
                    ($n, Format::I8, Left::Shared(a)) => {
                        emit!($n, $count, "k32.s32.s8.s8", "{a}, {b}, add;", a = in(reg64) a.bits())
                    }
                    ($n, Format::I8, Left::Registers(a)) => emit!($n, $count, "k32.s32.s8.s8",
                        "{{{a0}, {a1}, {a2}, {a3}}}, {b}, add;",
                        a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3]),
                )*
                _ => unreachable!(),
            }
        };
    }
    widths!(64: 32, 128: 64, 192: 96, 256: 128)
}
