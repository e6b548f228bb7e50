//! Plans the batched matrix product that MLA and the triangle update share.

pub use ferrokern_kernels::matmul::Transposed;
use ferrokern_kernels::matmul::*;
use ferrokern_kernels::{EPILOGUE_ROWS, GEMM_ROWS, GEMM_STEP_K, Sizes, TensorMap};

use crate::planner::Planner;
use crate::view::optional_param;
use crate::{Result, Tier, View};

// The Hopper products' cost model counts clocks, since their loads bound every tile but the widest.
/// The bytes that an H100 brings into a block in one clock.
const BYTES_INTO_A_BLOCK: f64 = 48.0;
/// Its clocks for a prologue and an epilogue that nothing hides.
pub const CLOCKS_AROUND_A_TILE: f64 = 2000.0;

/// `c[batch, side] = scale · a[batch] · b[side][batch]`.
pub struct Matmul<'v> {
    /// `[batch, rows, K]`. Below Hopper it may be one `[rows, K]` for the whole batch.
    pub a: View<'v>,
    /// `[batch, K, columns]`, or `[K, columns]` for the whole batch. With one side, both are the same.
    pub b: [View<'v>; 2],
    /// `[batch, sides, rows, columns]`.
    pub c: View<'v>,
    /// The Hopper kernels take no scale other than 1, nor do the Ampere ones in bf16.
    pub scale: f32,
}

impl Matmul<'_> {
    pub fn sizes(&self) -> Sizes {
        let [batch, sides, rows, columns] = std::array::from_fn(|axis| self.c.shape[axis] as u32);
        Sizes { batch, sides, rows, columns, k_len: self.a.shape[self.a.shape.len() - 1] as u32 }
    }

    /// Plans it in a `tier` whose kernels can read it. In f16, `units` `[batch, rows]` may scale the rows of a.
    pub fn plan(&self, tier: Tier, transposed: Transposed, units: Option<&View>, planner: &mut Planner) -> Result<()> {
        match tier {
            Tier::Hopper => self.hopper(planner, transposed, units.map(|x| x.with_axis(1).broadcast(1)).as_ref()),
            Tier::Ampere => self.ampere(planner, transposed, units, self.c.has_rows_made_of(16)),
            _ => self.general(planner),
        }
    }

    fn general(&self, planner: &mut Planner) -> Result<()> {
        let sizes = self.sizes();
        let tiles = |side: usize| sizes.tiles([side as u32; 2]);
        // The largest tiles must fill three quarters of the GPU, and waste under an eighth more at the edges.
        let kernel = match 4 * tiles(128) >= 3 * planner.multiprocessors() && tiles(128) <= tiles(64) / 7 * 2 {
            true => MATMUL_GENERAL.get(|tile| tile.side == 128),
            false => planner.square_tiles(&MATMUL_GENERAL, tiles),
        };
        planner.launch(kernel, &[tiles(kernel.settings.side)], (), self.params())
    }

    fn params(&self) -> GeneralParams {
        GeneralParams {
            a: self.a.param(),
            b: self.b.each_ref().map(View::param),
            c: self.c.param(),
            sizes: self.sizes(),
            scale: self.scale,
        }
    }

    /// a and b must have one 16-bit type, and rows that are aligned to 16 bytes and padded to that, with zeros along K.
    /// c has that type or f32. It `is_aligned` if its rows are aligned, and may be written up to a multiple of 16 bytes.
    pub fn ampere(
        &self,
        planner: &mut Planner,
        transposed: Transposed,
        units: Option<&View>,
        is_aligned: bool,
    ) -> Result<()> {
        let mut product = self.params();
        // A transposed operand's rows follow its last dimension. If it has one row, that stride may be anything.
        match transposed {
            Transposed::A if product.sizes.k_len == 1 => product.a.strides[2] = 0,
            Transposed::B if product.sizes.columns == 1 => product.b.iter_mut().for_each(|b| b.strides[2] = 0),
            _ => {}
        }
        let tile @ [block_m, block_n] = ampere_tile(product.sizes, planner).0;
        let kernel = MATMUL_AMPERE.get(|kernel| {
            (kernel.dtype, kernel.transposed, kernel.block_m, kernel.block_n)
                == (self.a.dtype, transposed, block_m as usize, block_n as usize)
        });
        let params = AmpereParams { product, units: optional_param(units), is_aligned };
        planner.launch_persistent(kernel, [product.sizes.tiles(tile), 1], (), params)
    }

    /// The columns of a tile on Hopper.
    pub fn hopper_tile_width(&self, transposed: Transposed, planner: &Planner) -> u32 {
        if transposed == Transposed::Neither {
            return hopper_tile(self.sizes(), planner).0;
        }
        // A narrow tile loads more for each product, so it must save a tenth of the columns to be worth it.
        let padded = |width| (self.c.shape[3] as u64).next_multiple_of(width);
        if 11 * padded(192) < 10 * padded(256) { 192 } else { 256 }
    }

    /// Every tensor must be fit for a tensor map. f16 needs [`HopperParams::units`].
    pub fn hopper(&self, planner: &mut Planner, transposed: Transposed, units: Option<&View>) -> Result<()> {
        let sizes = self.sizes();
        let width = self.hopper_tile_width(transposed, planner);
        let kernel = MATMUL_HOPPER.get(|kernel| {
            (kernel.dtype, kernel.transposed, kernel.block_n) == (self.a.dtype, transposed, width as usize)
        });
        let maps = HopperMaps {
            a: operand_map(&self.a, transposed == Transposed::A),
            b: self.b.each_ref().map(|b| operand_map(b, transposed == Transposed::B)),
            c: result_map(&self.c),
        };
        let params = HopperParams { sizes, units: optional_param(units), shares_b: self.b[0].shape.len() == 2 };
        planner.launch_persistent(kernel, [sizes.tiles([GEMM_ROWS, width]), 1], maps, params)
    }
}

/// The clocks of a Hopper tile's `steps` along K, each of which loads so many `lines` of the operands.
pub fn main_loop_clocks(steps: u32, lines: u32) -> f64 {
    f64::from(steps) * f64::from(2 * GEMM_STEP_K * lines) / BYTES_INTO_A_BLOCK
}

/// The best width of a tile for a product on Hopper with no transposed operand, and the clocks that it is predicted to take.
pub fn hopper_tile(sizes: Sizes, planner: &Planner) -> (u32, f64) {
    let clocks = [256, 192, 128, 64].map(|width| {
        let waves = sizes.tiles([GEMM_ROWS, width]).div_ceil(planner.multiprocessors());
        // A tile's epilogue runs under the next one's product.
        let main_loop = main_loop_clocks(sizes.k_len.div_ceil(GEMM_STEP_K), GEMM_ROWS + width);
        (width, waves as f64 * main_loop + CLOCKS_AROUND_A_TILE)
    });
    clocks.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are widths")
}

/// The best tile for a product in the Ampere tier, and the clocks that it is predicted to take.
pub fn ampere_tile(sizes: Sizes, planner: &Planner) -> ([u32; 2], f64) {
    // Each tile with the clocks of one element of K, on an H100. A small one loads more for each product.
    const TILES: [([u32; 2], f64); 3] = [([128, 256], 27.0), ([128, 128], 14.5), ([64, 64], 5.5)];
    /// The epilogue takes as long as so many elements of K.
    const EPILOGUE_K: f64 = 48.0;
    let clocks = TILES.map(|(tile, per_k)| {
        let waves = sizes.tiles(tile).div_ceil(planner.multiprocessors());
        (tile, waves as f64 * per_k * (f64::from(sizes.k_len) + EPILOGUE_K))
    });
    clocks.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are tiles")
}

/// The map of a Hopper product's operand, whose last two dimensions are a matrix.
pub fn operand_map(view: &View, transposed: bool) -> TensorMap {
    let mut axes = Vec::from_iter((0..view.shape.len()).rev());
    if transposed {
        axes.swap(0, 1);
    }
    crate::tma::tensor_map(view, &axes, GEMM_STEP_K)
}

/// The map of a Hopper product's result.
pub fn result_map(view: &View) -> TensorMap {
    TensorMap { panel_rows: EPILOGUE_ROWS, ..operand_map(view, false) }
}
