//! The parts that kernels are made of. Fragment layouts, swizzles and barrier phases stay in here.

mod array;
pub mod fma;
mod gemm;
mod order;
mod outbox;
mod product;
mod registers;
mod ring;
mod shared;
mod team;

pub use array::Array;
pub use gemm::{GEMM_ROWS, GEMM_STEP, GEMM_THREADS, GemmShared, GemmStage, SPARE_THREADS, gemm_roles};
pub use order::{Origin, Sizes, grouped_tile};
pub use outbox::{OUTBOX_ROWS, Outbox, Staging};
pub use product::{InFlight, LeftOperand, Matrix, multiply};
pub use registers::{Acc, Columns, Frag, Limit, Place};
pub use ring::{Barrier, Ring, Slot, Stages, init_barriers};
pub use shared::Tile;
pub use team::{WARPGROUP, Warpgroup, lanes_max, lanes_reduce, lanes_sum, prefix_sum, scatter_sums, strided_sum};
