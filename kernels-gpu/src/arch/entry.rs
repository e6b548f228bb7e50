//! How a Rust function becomes a kernel, on the GPU and on the simulator.

/// Declares a kernel, or the variants of one.
///
/// ```text
/// kernel! {
///     pub static FILL: General<(), FillParams> = fill;
/// }
/// kernel! {
///     pub static MATMUL: General<(), Params> = |S: Settings| matmul::<{ S.side }>;
///     MATMUL_32 { side: 32 }
///     MATMUL_64 { side: 64 }
/// }
/// ```
///
/// `General` is the [`Tier`](crate::Tier). The function takes `(&Maps, &Params, &Shared)`, and `Shared` is a
/// [`Block`](crate::Block). On the GPU this defines an entry point for each name. On the host it defines a
/// [`Kernel`](crate::Kernel) or [`Variants`](crate::Variants), which belongs in the registry.
macro_rules! kernel {
    (
        $(#[$doc:meta])*
        pub static $table:ident: $tier:ident<$maps:ty, $params:ty> = |$s:ident: $settings:ident| $function:expr;
        $($name:ident { $($fields:tt)* })+
    ) => {
        $(#[$doc])*
        #[cfg(not(target_arch = "nvptx64"))]
        pub static $table: $crate::Variants<$maps, $params, $settings> = $crate::Variants(&[$({
            const $s: $settings = $settings { $($fields)* };
            $crate::arch::kernel!(@host $name, $tier, $s, $function)
        }),+]);

        $($crate::arch::kernel!(@entry $name, $tier, $maps, $params, {
            const $s: $settings = $settings { $($fields)* };
            $function
        });)+
    };
    ($($(#[$doc:meta])* pub static $name:ident: $tier:ident<$maps:ty, $params:ty> = $function:path;)+) => {$(
        $(#[$doc])*
        #[cfg(not(target_arch = "nvptx64"))]
        pub static $name: $crate::Kernel<$maps, $params> = $crate::arch::kernel!(@host $name, $tier, (), $function);

        $crate::arch::kernel!(@entry $name, $tier, $maps, $params, $function);
    )+};
    (@host $name:ident, $tier:ident, $settings:expr, $function:expr) => {
        $crate::Kernel::new(
            stringify!($name),
            $crate::Tier::$tier,
            $settings,
            $function,
            core::cfg_select! {
                feature = "sim" => { Some(|maps, params| $crate::arch::enter($function, maps, params, params)) }
                _ => { None }
            },
        )
    };
    (@entry $name:ident, $tier:ident, $maps:ty, $params:ty, $function:expr) => {
        /// # Safety
        /// The parameters must describe live tensors, and the block must be as its `Kernel` says.
        #[cfg(target_arch = "nvptx64")]
        #[unsafe(no_mangle)]
        #[allow(non_snake_case)]
        pub unsafe extern "ptx-kernel" fn $name(arguments: $crate::Arguments<$maps, $params>) {
            if const { !$crate::arch::is_selected(stringify!($name), $crate::Tier::$tier) } {
                return;
            }
            let in_place: *const $crate::Arguments<$maps, $params>;
            // SAFETY: the marker is only text, and the kernel's one parameter outlives the call.
            // Its address is taken in PTX because `&arguments.maps` would copy the maps to local memory, where the copy
            // engine cannot read them.
            unsafe {
                core::arch::asm!(concat!(".pragma \"tier ", stringify!($tier), "\";"));
                core::arch::asm!(
                    concat!("mov.u64 {0}, ", stringify!($name), "_param_0;"),
                    "cvta.param.u64 {0}, {0};",
                    out(reg64) in_place,
                    options(pure, nomem, nostack),
                );
                $crate::arch::enter($function, &(*in_place).maps, &arguments.params, &(*in_place).params);
            }
        }
    };
}
pub(crate) use kernel;

/// Whether this run of the compiler is the one for `tier`, and `name` contains one of the words that `build-ptx --only`
/// was given, if any.
#[cfg(target_arch = "nvptx64")]
pub const fn is_selected(name: &str, tier: crate::Tier) -> bool {
    let is_pinned = match tier {
        crate::Tier::General => false,
        crate::Tier::Ampere => true,
        crate::Tier::Hopper => cfg!(any(family = "attention", family = "linear", family = "triangle")),
    };
    if cfg!(pinned_thread_idx) != is_pinned {
        return false;
    }
    let name = name.as_bytes();
    let parts = env!("FERROKERN_BUILD_ONLY").as_bytes();
    let mut part = 0;
    while part <= parts.len() {
        let mut start = 0;
        while start < name.len() {
            let mut len = 0;
            while part + len < parts.len() && start + len < name.len() && parts[part + len] == name[start + len] {
                len += 1;
            }
            if (part == 0 || parts[part - 1] == b' ') && (part + len == parts.len() || parts[part + len] == b' ') {
                return true;
            }
            start += 1;
        }
        part += 1;
    }
    false
}

/// The grid dependency wait of programmatic dependent launch: waits until the stream's earlier kernel has finished and
/// its writes show, and lets the next kernel's blocks move in.
///
/// On Hopper every launch may start early, so this comes before any access to memory that others may change. Only sm_90
/// has the instructions: `build-ptx` makes comments of them in the other tiers, and the host revives them on Hopper.
pub fn grid_dependency_wait() {
    gpu_or_sim!(ptx!("griddepcontrol.wait;", "griddepcontrol.launch_dependents;"), {})
}

/// That wait, in a kernel that [defers](crate::Block::DEFERS_GRID_DEPENDENCY_WAIT) it since the launch may run `beside` the
/// one before. Returns whether the block has work.
///
/// The two must share no data, and the earlier one must wait first of all: it lets these blocks in only after that, so all
/// older work is done. The grid then has one more block, which waits for it, for the sake of the launches that follow.
pub fn wait_unless(beside: bool) -> bool {
    let is_extra = beside && super::block_idx() + 1 == super::grid_dim();
    if beside {
        gpu_or_sim!(ptx!("griddepcontrol.launch_dependents;"), {});
    }
    if !beside || is_extra {
        grid_dependency_wait();
    }
    !is_extra
}

/// Runs one thread of a kernel, and leaves the marker from which `build-ptx` writes its launch bounds.
pub fn enter<M, P, B: crate::Block>(function: impl Fn(&M, &P, &B), maps: &M, params: &P, params_in_place: &P) {
    let shared: *const u8 = gpu_or_sim!(
        {
            ptx!(".pragma \"bounds {} {} {}\";", const B::THREADS, const B::BLOCKS_PER_MULTIPROCESSOR, const size_of::<B>());
            for offset in (0..size_of::<M>()).step_by(size_of::<super::TensorMap>()) {
                ptx!("prefetch.tensormap [{}];", in(reg64) core::ptr::from_ref(maps).addr() + offset);
            }
            super::shared_window().0
        },
        super::sim::shared_base()
    );
    if !B::DEFERS_GRID_DEPENDENCY_WAIT {
        grid_dependency_wait();
    }
    let params = if B::INDEXES_PARAMS { params_in_place } else { params };
    // SAFETY: the launch gives the block `size_of::<B>()` bytes, aligned to 1024, and by its contract a `Block` may
    // stand on any bytes.
    function(maps, params, unsafe { &*shared.cast() });
}
