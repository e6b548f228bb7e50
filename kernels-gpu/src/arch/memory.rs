//! Loads and stores. A Rust pointer would give slower, generic ones.

#[cfg(not(target_arch = "nvptx64"))]
use super::*;

/// A value that one instruction moves: 1, 2, 4, 8 or 16 bytes, aligned to its size.
pub trait Word: Copy {
    /// Takes the value from the first of four registers.
    fn from_registers(registers: [u32; 4]) -> Self;

    /// Puts the value in the first of four registers.
    fn to_registers(self) -> [u32; 4];
}

macro_rules! scalar_words {
    ($($type:ty: $from_bits:expr, $to_bits:expr;)*) => {$(
        impl Word for $type {
            fn from_registers(registers: [u32; 4]) -> Self {
                $from_bits(registers[0])
            }

            fn to_registers(self) -> [u32; 4] {
                [$to_bits(self), 0, 0, 0]
            }
        }
    )*};
}

scalar_words! {
    u8: |bits| bits as u8, u32::from;
    u16: |bits| bits as u16, u32::from;
    u32: u32::from, u32::from;
    i32: u32::cast_signed, i32::cast_unsigned;
    f32: f32::from_bits, f32::to_bits;
}

impl<T: Word, const N: usize> Word for [T; N] {
    fn from_registers(registers: [u32; 4]) -> Self {
        const { assert!(size_of::<T>() == 4 && matches!(N, 1 | 2 | 4)) };
        core::array::from_fn(|i| T::from_registers([registers[i]; 4]))
    }

    fn to_registers(self) -> [u32; 4] {
        core::array::from_fn(|i| self[i % N].to_registers()[0])
    }
}

/// Emits the load or store of `W`'s width, between the texts `$before` and `$after`, on the registers `$r`.
#[cfg(target_arch = "nvptx64")]
macro_rules! sized {
    ($before:literal, $after:literal, $class:tt $r:ident, $($operands:tt)*) => {
        match size_of::<W>() {
            1 => ptx!(concat!($before, "u8", sized!(@ $class "{}"), $after), $class(reg32) $r[0], $($operands)*),
            2 => ptx!(concat!($before, "u16", sized!(@ $class "{}"), $after), $class(reg32) $r[0], $($operands)*),
            4 => ptx!(concat!($before, "b32", sized!(@ $class "{}"), $after), $class(reg32) $r[0], $($operands)*),
            8 => ptx!(
                concat!($before, "v2.b32", sized!(@ $class "{{{}, {}}}"), $after),
                $class(reg32) $r[0], $class(reg32) $r[1], $($operands)*
            ),
            _ => ptx!(
                concat!($before, "v4.b32", sized!(@ $class "{{{}, {}, {}, {}}}"), $after),
                $class(reg32) $r[0], $class(reg32) $r[1], $class(reg32) $r[2], $class(reg32) $r[3], $($operands)*
            ),
        }
    };
    (@ in $registers:literal) => { concat!(" [{at}], ", $registers, ";") };
    (@ $loaded:tt $registers:literal) => { concat!(" ", $registers, ", [{at}];") };
}

/// Reads global memory if `wanted`, and gives zeros otherwise. It never branches, so loads in a row overlap.
pub fn load_global<W: Word>(address: u64, wanted: bool) -> W {
    W::from_registers(load_global_registers::<W>(address, wanted))
}

/// The same, as the registers that the load fills, with zeros above a narrow value. Narrowing one would wait for it.
pub fn load_global_registers<W: Word>(address: u64, wanted: bool) -> [u32; 4] {
    gpu_or_sim!(
        {
            let mut r = [0u32; 4];
            sized!("{{ .reg .pred p; setp.ne.b32 p, {wanted}, 0; @p ld.global.", " }}", inout r,
                at = in(reg64) address, wanted = in(reg32) u32::from(wanted));
            r
        },
        if wanted { sim::read_global(address, size_of::<W>()) } else { [0; 4] }
    )
}

/// [`load_global`] for what is read once, in whole lines of 128 bytes: L2 fetches the line, and L1 keeps nothing.
pub fn stream_global<W: Word>(address: u64, wanted: bool) -> W {
    gpu_or_sim!(
        {
            let mut r = [0u32; 4];
            sized!("{{ .reg .pred p; setp.ne.b32 p, {wanted}, 0; @p ld.global.L1::no_allocate.L2::128B.", " }}", inout r,
                at = in(reg64) address, wanted = in(reg32) u32::from(wanted));
            W::from_registers(r)
        },
        load_global(address, wanted)
    )
}

/// Writes global memory if `wanted`.
pub fn store_global<W: Word>(address: u64, value: W, wanted: bool) {
    gpu_or_sim!(
        {
            let r = value.to_registers();
            sized!("{{ .reg .pred p; setp.ne.b32 p, {wanted}, 0; @p st.global.", " }}", in r,
                at = in(reg64) address, wanted = in(reg32) u32::from(wanted))
        },
        if wanted {
            sim::write_global(address, size_of::<W>(), value.to_registers())
        }
    )
}

/// [`store_global`] for what the block does not read again: L1 keeps nothing.
pub fn stream_to_global<W: Word>(address: u64, value: W, wanted: bool) {
    gpu_or_sim!(
        {
            let r = value.to_registers();
            sized!("{{ .reg .pred p; setp.ne.b32 p, {wanted}, 0; @p st.global.L1::no_allocate.", " }}", in r,
                at = in(reg64) address, wanted = in(reg32) u32::from(wanted))
        },
        store_global(address, value, wanted)
    )
}

/// Adds 1 to a word of global memory that other blocks count on too, and returns what it held.
pub fn atomic_increment(address: u64) -> u32 {
    gpu_or_sim!(
        {
            let earlier;
            ptx!("atom.global.add.u32 {}, [{}], 1;", out(reg32) earlier, in(reg64) address);
            earlier
        },
        sim::update_global(address, &|word| word.wrapping_add(1))
    )
}

/// Raises such a word to `value`.
pub fn atomic_max(address: u64, value: u32) {
    gpu_or_sim!(
        ptx!("red.global.max.u32 [{}], {};", in(reg64) address, in(reg32) value),
        _ = sim::update_global(address, &|word| word.max(value))
    )
}

/// Reads shared memory.
pub fn load_shared<W: Word>(address: u32) -> W {
    gpu_or_sim!(
        {
            let mut r = [0u32; 4];
            sized!("ld.shared.", "", out r, at = in(reg32) address);
            W::from_registers(r)
        },
        W::from_registers(sim::read_shared(address, size_of::<W>()))
    )
}

/// Writes shared memory.
pub fn store_shared<W: Word>(address: u32, value: W) {
    gpu_or_sim!(
        {
            let r = value.to_registers();
            sized!("st.shared.", "", in r, at = in(reg32) address)
        },
        sim::write_shared(address, size_of::<W>(), value.to_registers())
    )
}

/// The start of the block's shared memory, as a pointer and as a shared address.
#[cfg(target_arch = "nvptx64")]
pub(super) fn shared_window() -> (*const u8, u32) {
    let pointer;
    ptx!("cvta.shared.u64 {}, dynamic_shared;", out(reg64) pointer, options(pure, nomem, nostack));
    (pointer, compute!("mov.u32 {}, dynamic_shared;"))
}

/// The address by which instructions name a part of the block's shared memory.
pub fn shared_address<T>(part: &T) -> u32 {
    let (start, base): (*const u8, u32) = gpu_or_sim!(shared_window(), (sim::shared_base(), 0));
    base + (core::ptr::from_ref(part).addr() - start.addr()) as u32
}
