//! Plans the batched matrix product that MLA and the triangle update share.

pub mod cost;

pub use ferrokern_kernels::matmul::Transposed;
use ferrokern_kernels::matmul::*;
use ferrokern_kernels::{EPILOGUE_ROWS, GEMM_ROWS, GEMM_STEP_K, Sizes, TensorMap, TileOrder};

use crate::planner::Planner;
use crate::view::optional_param;
use crate::{Result, Tier, View};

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
        planner.launch(kernel, &[tiles(kernel.settings.side)], (), self.params([kernel.settings.side as u32; 2]))
    }

    fn params(&self, tile: [u32; 2]) -> GeneralParams {
        GeneralParams {
            a: self.a.param(),
            b: self.b.each_ref().map(View::param),
            c: self.c.param(),
            tiles: self.sizes().in_tiles(tile),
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
        let sizes = self.sizes();
        let tile @ [block_m, block_n] = cost::ampere_tile(sizes, planner).0;
        let mut product = self.params(tile);
        // A transposed operand's rows follow its last dimension. If it has one row, that stride may be anything.
        match transposed {
            Transposed::A if sizes.k_len == 1 => product.a.strides[2] = 0,
            Transposed::B if sizes.columns == 1 => product.b.iter_mut().for_each(|b| b.strides[2] = 0),
            _ => {}
        }
        let kernel = MATMUL_AMPERE.get(|kernel| {
            (kernel.dtype, kernel.transposed, kernel.block_m, kernel.block_n)
                == (self.a.dtype, transposed, block_m as usize, block_n as usize)
        });
        let params = AmpereParams { product, units: optional_param(units), is_aligned };
        planner.launch_persistent(kernel, [sizes.tiles(tile), 1], (), params)
    }

    /// The rows and columns of a tile on Hopper.
    pub fn hopper_tile(&self, transposed: Transposed, planner: &Planner) -> [u32; 2] {
        if transposed == Transposed::Neither {
            return cost::hopper_tile(self.sizes(), planner).0;
        }
        // The last tile of a row is only as wide as it must be. A narrow one loads more for each product, so it must even out
        // the tiles without adding any.
        let across = |width| self.sizes().columns.div_ceil(width);
        [GEMM_ROWS, if across(192) == across(256) { 192 } else { 256 }]
    }

    /// Every tensor must be fit for a tensor map. f16 needs [`HopperParams::units`].
    pub fn hopper(&self, planner: &mut Planner, transposed: Transposed, units: Option<&View>) -> Result<()> {
        let sizes = self.sizes();
        let tile @ [height, width] = self.hopper_tile(transposed, planner);
        let kernel = MATMUL_HOPPER.get(|kernel| {
            (kernel.dtype, kernel.transposed, kernel.block_n) == (self.a.dtype, transposed, width as usize)
        });
        let order = sizes.in_tiles(tile);
        let maps = HopperMaps {
            a: match transposed {
                Transposed::Neither => left_map(&self.a, &order),
                _ => operand_map(&self.a, transposed == Transposed::A),
            },
            b: self.b.each_ref().map(|b| operand_map(b, transposed == Transposed::B)),
            c: result_map(&self.c),
        };
        let params = HopperParams { tiles: order, units: optional_param(units), shares_b: self.b[0].shape.len() == 2 };
        let tiles = order.count as usize;
        let shares_loads =
            sizes.rows > height && tiles.is_multiple_of(2) && cost::repays_clusters(sizes, tile, planner);
        let cluster_size = if shares_loads { 2 } else { 1 };
        planner.launch_persistent_clusters(kernel, [tiles, 1], cluster_size, maps, params)
    }
}

/// The map of a Hopper product's operand, whose last two dimensions are a matrix.
pub fn operand_map(view: &View, transposed: bool) -> TensorMap {
    let mut axes = Vec::from_iter((0..view.shape.len()).rev());
    if transposed {
        axes.swap(0, 1);
    }
    crate::tma::tensor_map(view, &axes, GEMM_STEP_K)
}

/// The same for a K-major a, in a kernel that loads only the rows that a tile has.
pub fn left_map(view: &View, tiles: &TileOrder) -> TensorMap {
    TensorMap { panel_rows: tiles.panel_rows(), ..operand_map(view, false) }
}

/// The map of a Hopper product's result.
pub fn result_map(view: &View) -> TensorMap {
    TensorMap { panel_rows: EPILOGUE_ROWS, ..operand_map(view, false) }
}
