//! The tile scheduler: the order in which blocks take the tiles of a product.

use core::iter::successors;

use super::{Divisor, GEMM_ROWS};
use crate::arch::{block_idx, grid_dim};

/// Rows of tiles in a group.
const GROUP_ROWS: u32 = 16;

/// The (row, column) of tile number `tile` in a grid of `rows` × `columns` tiles. It walks `group` rows before moving
/// right, so that neighbouring blocks share operands in L2.
pub fn grouped_tile(tile: u32, [rows, columns]: [u32; 2], group: u32) -> (u32, u32) {
    let per_group = (group * columns).max(1);
    let first = tile / per_group * group;
    let within = tile % per_group;
    let height = (rows - first).min(group).max(1);
    (first + within % height, within / height)
}

/// The sizes of a product.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sizes {
    /// Independent products.
    pub batch: u32,
    /// Results for each left operand.
    pub sides: u32,
    /// Rows of a and c.
    pub rows: u32,
    /// Columns of b and c.
    pub columns: u32,
    /// K: the columns of a, and the rows of b.
    pub k_len: u32,
}

/// Where a tile of c lies.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub batch: u32,
    pub side: u32,
    pub row: u32,
    pub column: u32,
}

impl Sizes {
    /// How many tiles of `height` × `width` cover c.
    pub fn tiles(&self, [height, width]: [u32; 2]) -> usize {
        let counts = [self.batch, self.sides, self.rows.div_ceil(height), self.columns.div_ceil(width)];
        counts.iter().fold(1, |tiles, &count| tiles.saturating_mul(count as usize))
    }

    /// Whether a Hopper product has one row of tiles, so that reading b takes all its time.
    pub(crate) fn has_few_rows(&self) -> bool {
        self.batch == 1 && self.rows <= GEMM_ROWS
    }

    /// The order of the tiles of `height` × `width`. A launch takes fewer than 2³¹.
    pub fn in_tiles(self, size @ [height, width]: [u32; 2]) -> TileOrder {
        let rows = self.rows.div_ceil(height);
        let per_side = self.columns.div_ceil(width) as usize;
        let per_row = per_side * self.sides as usize;
        TileOrder {
            sizes: self,
            size,
            count: self.tiles(size).min(u32::MAX as usize) as u32,
            per_batch: Divisor::new(per_row.saturating_mul(rows as usize)),
            per_group: Divisor::new(per_row * GROUP_ROWS as usize),
            whole_groups: rows / GROUP_ROWS,
            last_group_rows: Divisor::new((rows % GROUP_ROWS) as usize),
            per_side: Divisor::new(per_side),
        }
    }
}

/// A product's tiles in the order of `grouped_tile`, with its divisions prepared.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TileOrder {
    /// The product's.
    pub sizes: Sizes,
    /// The number of tiles.
    pub count: u32,
    size: [u32; 2],
    per_batch: Divisor,
    per_group: Divisor,
    whole_groups: u32,
    last_group_rows: Divisor,
    per_side: Divisor,
}

impl TileOrder {
    /// The rows that each consumer of a Hopper product takes. Up to 64 go to one, and more are halved.
    pub(crate) fn consumer_rows(&self) -> u32 {
        if self.size[0] > 64 { self.size[0] / 2 } else { self.size[0] }
    }

    /// Rows in the panels of a Hopper product's a, if that is K-major. TMA takes as long for a row of zeros as for any.
    pub fn panel_rows(&self) -> u32 {
        self.sizes.rows.next_multiple_of(8).min(self.consumer_rows())
    }

    /// The rows of the tile at `origin`.
    pub(crate) fn rows_from(&self, origin: Origin) -> u32 {
        (self.sizes.rows - origin.row).min(self.size[0])
    }

    /// The tiles that this block takes, in a persistent grid.
    pub(crate) fn own(self) -> impl Iterator<Item = Origin> + Clone {
        self.own_numbers().map(move |tile| self.origin(tile))
    }

    /// Their numbers. Each round moves the blocks on by a pair, so that none keeps getting the short tiles at an edge.
    pub(crate) fn own_numbers(self) -> impl Iterator<Item = u32> + Clone {
        let next = |&(first, place): &(u32, u32)| {
            Some((first + grid_dim(), if place + 2 < grid_dim() { place + 2 } else { place + 2 - grid_dim().max(2) }))
        };
        successors(Some((0, block_idx())), next)
            .map(|(first, place)| first + place)
            .take_while(move |&tile| tile < self.count)
    }

    /// Where tile number `tile` lies.
    pub(crate) fn origin(&self, tile: u32) -> Origin {
        let (batch, tile) = self.per_batch.divide(tile);
        let (group, tile) = self.per_group.divide(tile);
        let (column, row) = if group < self.whole_groups {
            (tile / GROUP_ROWS, tile % GROUP_ROWS)
        } else {
            self.last_group_rows.divide(tile)
        };
        let (side, column) = self.per_side.divide(column);
        Origin {
            // The last of the batch is the likeliest to be in L2 still.
            batch: self.sizes.batch - 1 - batch,
            side,
            row: (group * GROUP_ROWS + row) * self.size[0],
            column: column * self.size[1],
        }
    }
}
