//! The parts that kernels are made of.
//!
//! | files | tiers | what they hold |
//! |---|---|---|
//! | `registers`, `shared`, `array`, `lanes`, `block_scan`, `order`, `divisor` | all | register and shared tiles, reductions, the tile scheduler |
//! | `fma` | general | a block's product in f32 |
//! | `corner`, `multistage`, `rows`, `stash` | Ampere | `ldmatrix` fragments, the `cp.async` pipeline, copies of any rows |
//! | `product`, `ring`, `warpgroup`, `turns`, `gemm`, `epilogue` | Hopper | `wgmma`, the `mbarrier` pipeline, warp specialization |

mod array;
mod block_scan;
mod corner;
mod divisor;
mod epilogue;
pub mod fma;
mod gemm;
mod lanes;
mod multistage;
mod order;
mod product;
mod registers;
mod ring;
mod rows;
mod shared;
mod stash;
mod turns;
mod warpgroup;

pub use array::Array;
pub use block_scan::BlockScan;
pub use corner::{Corner, Fragments, Major, Side};
pub use divisor::Divisor;
pub use epilogue::{EPILOGUE_ROWS, Epilogue, Staging};
pub use gemm::{Extent, GEMM_ROWS, GEMM_STEP_K, GEMM_THREADS, GemmRoles, GemmShared, GemmStage, SPARE_THREADS};
pub use lanes::{halve_sums, lanes_max, lanes_reduce, lanes_sum, prefix_sum, scatter_sums, strided_sum};
pub use multistage::{Lines, Multistage, MultistageStages, WarpLines};
pub use order::{Origin, Sizes, TileOrder, grouped_tile};
pub use product::{Codes, InFlight, LeftOperand, Matrix, multiply};
pub use registers::{Acc, Columns, Frag, Limit, Place};
pub use ring::{Arrivals, Barrier, Empty, Full, Ring, Slot, Slots, Stages, init_barriers, init_cluster_barriers};
pub use rows::Rows;
pub use shared::{Tile, narrow_chunk, widen_chunk};
pub use stash::{Stash, Words};
pub use turns::Turns;
pub use warpgroup::{WARPGROUP, Warpgroup};
