//! Predicts the clocks that a product takes with each tile. The figures are fitted to sweeps on Hopper.

use ferrokern_kernels::{GEMM_STEP_K, Sizes};

use crate::planner::Planner;

/// The bytes that L2 gives one block in a clock.
const BYTES_INTO_A_BLOCK: f64 = 72.0;
/// And all blocks together.
const BYTES_OUT_OF_L2: f64 = 7000.0;
/// No step along K is quicker.
const SHORTEST_STEP: f64 = 240.0;
/// What a step's barriers add to its `wgmma`s.
const CLOCKS_AROUND_A_STEP: f64 = 80.0;
/// What a tile's start and its rounding add.
const CLOCKS_AROUND_A_TILE: f64 = 500.0;
/// Each column of a block's last tile leaves in so many clocks, which no product hides.
const CLOCKS_TO_STORE_A_COLUMN: f64 = 7.5;
/// What split-K's reduction adds as a launch.
const REDUCTION_CLOCKS: f64 = 4400.0;
/// The partial sums that are written and read again in one clock.
const PARTIAL_SUMS_A_CLOCK: f64 = 190.0;
/// Clusters take about 1000 clocks longer to start, and save a few percent.
const SHORTEST_IN_CLUSTERS: f64 = 40_000.0;

/// A product on Hopper in tiles of `height` × `width`.
pub fn hopper_clocks(sizes: Sizes, tile @ [height, width]: [u32; 2], planner: &Planner) -> f64 {
    let steps = sizes.k_len.div_ceil(GEMM_STEP_K);
    let tiles = sizes.tiles(tile);
    let rows = height.min(sizes.rows);
    let bytes = f64::from(2 * GEMM_STEP_K * (rows + width));
    let loading =
        (bytes / BYTES_INTO_A_BLOCK).max(bytes * tiles.min(planner.multiprocessors()) as f64 / BYTES_OUT_OF_L2);
    // The tensor cores take 2 clocks for each column of a warpgroup's step.
    let multiplying = f64::from(2 * width * rows.div_ceil(64)) + CLOCKS_AROUND_A_STEP;
    let step = loading.max(multiplying).max(SHORTEST_STEP);
    tiles.div_ceil(planner.multiprocessors()) as f64 * (f64::from(steps) * step + CLOCKS_AROUND_A_TILE)
        + f64::from(width) * CLOCKS_TO_STORE_A_COLUMN
}

/// The best tile for a product on Hopper with no transposed operand, and its clocks.
pub fn hopper_tile(sizes: Sizes, planner: &Planner) -> ([u32; 2], f64) {
    let tiles = [256, 192, 128, 64].into_iter().flat_map(|width| [128, 96, 64].map(|height| [height, width]));
    cheapest(tiles.map(|tile| (tile, hopper_clocks(sizes, tile, planner))))
}

/// Whether a product on Hopper is long enough to gain by multicast.
pub fn repays_clusters(sizes: Sizes, tile: [u32; 2], planner: &Planner) -> bool {
    hopper_clocks(sizes, tile, planner) > SHORTEST_IN_CLUSTERS
}

/// The best tile for a product in the Ampere tier, and its clocks.
pub fn ampere_tile(sizes: Sizes, planner: &Planner) -> ([u32; 2], f64) {
    // Each tile with the clocks of one element of K. A small one loads more for each product.
    const TILES: [([u32; 2], f64); 3] = [([128, 256], 27.0), ([128, 128], 14.5), ([64, 64], 5.5)];
    /// The epilogue takes as long as so many elements of K.
    const EPILOGUE_K: f64 = 48.0;
    cheapest(TILES.map(|(tile, per_k)| {
        let waves = sizes.tiles(tile).div_ceil(planner.multiprocessors());
        (tile, waves as f64 * per_k * (f64::from(sizes.k_len) + EPILOGUE_K))
    }))
}

/// Writing a product's partial sums, and adding them in a launch of its own.
pub fn reduction_clocks(sizes: Sizes, splits: u32) -> f64 {
    REDUCTION_CLOCKS + sizes.tiles([1, 1]) as f64 * f64::from(splits) / PARTIAL_SUMS_A_CLOCK
}

/// The first of the `choices` with the fewest clocks.
pub fn cheapest<T>(choices: impl IntoIterator<Item = (T, f64)>) -> (T, f64) {
    choices.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a choice")
}
