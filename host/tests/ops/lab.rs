//! Runs one test body twice, on the device under test and on the reference, and compares the results.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Mutex;

use ferrokern::{DType, Device, Op, Precision, Tensor, Tier};

use crate::data::{Data, Random};
use crate::placed::{Layout, Placed};
use crate::sampling::{leave_unless_new, unless_left};

/// The kernels whose results have been looked at, and whether that was on a GPU.
pub static REACHED: Mutex<BTreeSet<(bool, &str)>> = Mutex::new(BTreeSet::new());

/// What a case must show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    /// The results are the reference's.
    Right,
    /// Eight threads at once, with warps in other orders, get the bits of one run alone.
    Repeatable,
    /// Garbage in the index tensors causes no stray access and no hang.
    Contained,
}

/// All that a case varies beside the op's own arguments.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub seed: u64,
    /// The type of the output.
    pub dtype: DType,
    pub precision: Option<Precision>,
    pub layout: Layout,
    /// Few multiprocessors make a small case loop where a large one would.
    pub multiprocessors: u32,
    /// The tier that the plan must be in, or the device's own if that is lower.
    pub needs: Option<Tier>,
    /// The highest tier that the device may use. Under `Ampere` it has 99 KB of shared memory.
    pub ceiling: Tier,
    pub claim: Claim,
}

impl Setup {
    pub const fn plain(dtype: DType) -> Self {
        Self {
            seed: 0,
            dtype,
            precision: None,
            layout: Layout::Contiguous,
            multiprocessors: 132,
            needs: None,
            ceiling: Tier::Hopper,
            claim: Claim::Right,
        }
    }

    /// A `fast` call that must run in the device's highest tier.
    pub const fn fastest(dtype: DType) -> Self {
        Self { precision: Some(Precision::Fast), needs: Some(Tier::Hopper), ..Self::plain(dtype) }
    }

    /// The same with no broadcast, which differs from call to call.
    pub fn for_several_calls(self) -> Self {
        Self { layout: if self.layout == Layout::Broadcast { Layout::Aligned } else { self.layout }, ..self }
    }

    pub fn is_exact(&self) -> bool {
        self.dtype == DType::F32 && self.precision != Some(Precision::Fast)
    }

    /// The promised error of every op but attention.
    pub fn tolerance(&self) -> f64 {
        match self.dtype {
            _ if self.is_exact() => 2e-5,
            DType::F16 => 2e-3,
            _ => 1e-2,
        }
    }

    /// Asserts the claim of the outputs that `body` gives on `device`.
    pub fn compare(&self, device: &Device, tolerance: f64, body: impl Fn(&Lab) -> Vec<Data> + Sync) {
        let run = || body(&Lab::new(device, self));
        let Some(got) = unless_left(run) else { return };
        let hold_against = |wanted: Vec<Data>, tolerance| {
            assert_eq!(got.len(), wanted.len());
            for (got, wanted) in got.iter().zip(&wanted) {
                // A state of another type than the output adds that type's rounding.
                let is_rounded = tolerance > 0.0 && got.dtype != self.dtype;
                assert_close(got, wanted, tolerance + if is_rounded { rounding_of(got.dtype) } else { 0.0 });
            }
        };
        match self.claim {
            Claim::Right => hold_against(body(&Lab::reference(self)), tolerance),
            Claim::Repeatable => std::thread::scope(|scope| {
                [(); 8]
                    .map(|()| scope.spawn(run))
                    .into_iter()
                    .for_each(|again| hold_against(again.join().unwrap(), 0.0))
            }),
            // The simulator and the gaps have said all.
            Claim::Contained => {}
        }
    }
}

/// The largest relative error of storing a value in `dtype`, beyond f32's.
fn rounding_of(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2f64.powi(-8),
        DType::F16 => 2f64.powi(-11),
        _ => 0.0,
    }
}

/// Bounds the relative L2 error, and each element's against the largest. What is not finite must match.
pub fn assert_close(got: &Data, wanted: &Data, tolerance: f64) {
    assert_eq!(got.shape, wanted.shape);
    let mut error = 0.0;
    let mut norm = 0.0;
    let mut worst = 0f64;
    let mut largest = 0f64;
    for (index, (&got, &wanted)) in got.values.iter().zip(&wanted.values).enumerate() {
        if got.is_finite() && wanted.is_finite() {
            error += (got - wanted).powi(2);
            norm += wanted.powi(2);
            worst = worst.max((got - wanted).abs());
            largest = largest.max(wanted.abs());
        } else {
            assert!(got == wanted || got.is_nan() && wanted.is_nan(), "element {index} is {got}, not {wanted}");
        }
    }
    let shape = &got.shape;
    assert!(
        error.sqrt() <= tolerance * norm.sqrt(),
        "{shape:?} is off by {:.1e}, above {tolerance}",
        (error / norm).sqrt()
    );
    assert!(
        worst <= 5.0 * tolerance * largest,
        "an element of {shape:?} is off by {:.1e} of the largest",
        worst / largest
    );
}

pub struct Lab {
    pub device: Device,
    setup: Setup,
    /// The reference takes the same values as f32, so that its outputs are not rounded to 16 bits.
    is_reference: bool,
    random: RefCell<Random>,
}

impl Lab {
    pub fn new(device: &Device, setup: &Setup) -> Self {
        let device = device.clone().with_multiprocessors(NonZeroU32::new(setup.multiprocessors).unwrap());
        let device = match setup.ceiling {
            Tier::General => device.general_only(),
            Tier::Ampere => device.planning_for("sm_89").unwrap(),
            _ => device,
        };
        // SAFETY: blocks may then race, but only on plain numbers that the test does not use.
        let device = if setup.claim == Claim::Contained { unsafe { device.passing_bad_indices() } } else { device };
        Self { device, setup: *setup, is_reference: false, random: Random::new(setup.seed).into() }
    }

    pub fn reference(setup: &Setup) -> Self {
        Self { is_reference: true, ..Self::new(&Device::cpu(), setup) }
    }

    pub fn dtype(&self, dtype: DType) -> DType {
        if self.is_reference && matches!(dtype, DType::BF16 | DType::F16) { DType::F32 } else { dtype }
    }

    pub fn place(&self, data: &Data) -> Placed {
        let is_index = matches!(data.dtype, DType::I32 | DType::U32 | DType::I64);
        if is_index && self.setup.claim == Claim::Contained {
            let garbled = self.random.borrow_mut().garbled(data);
            return self.place_as(&garbled, 1);
        }
        self.place_as(data, 1)
    }

    /// As [`place`](Self::place), with any stride in the last dimension too.
    pub fn place_strided(&self, data: &Data) -> Placed {
        self.place_as(data, 0)
    }

    /// A contiguous tensor, for a test to take its own views of.
    pub fn upload(&self, data: &Data) -> Tensor {
        Tensor::from_f64(&self.device, self.dtype(data.dtype), &data.shape, &data.values).unwrap()
    }

    fn place_as(&self, data: &Data, dense: usize) -> Placed {
        let data = Data { dtype: self.dtype(data.dtype), ..data.clone() };
        let layout =
            if self.is_reference && self.setup.layout == Layout::Far { Layout::Aligned } else { self.setup.layout };
        Placed::new(&self.device, &data, layout, dense, &mut self.random.borrow_mut())
    }

    /// Runs `op` through the raw layer, on outputs and a workspace that are full of NaN.
    pub fn run(&self, op: &impl Op) -> Vec<Data> {
        let place = |spec: ferrokern::OutputSpec| {
            // MLA's output, the only one of five dimensions, has its heads contiguous.
            let dense = if spec.shape.len() == 5 { 2 } else { 1 };
            self.place_as(&Data::from_fn(spec.dtype, &spec.shape, |_| f64::NAN), dense)
        };
        let mut outputs = Vec::from_iter(op.outputs().unwrap().into_iter().map(place));
        let views = Vec::from_iter(outputs.iter_mut().map(Placed::view_mut));
        let plan = op.plan(&self.device, &views).unwrap();
        if self.setup.needs.is_some() {
            assert_eq!(plan.tier(), self.setup.needs.min(self.device.tier()), "{plan}");
        }

        if self.device.is_gpu() {
            leave_unless_new(&plan);
        }
        if self.setup.claim == Claim::Right {
            REACHED.lock().unwrap().extend(plan.kernels().map(|kernel| (self.device.is_gpu(), kernel)));
        }

        let bytes = plan.workspace_bytes();
        // compute-sanitizer's initcheck sees a stale read only in memory that nothing has written.
        let mut workspace = match std::env::var_os("FERROKERN_BLANK_WORKSPACE") {
            Some(_) => Tensor::empty(&self.device, DType::U8, &[bytes]).unwrap(),
            None => Tensor::from_slice(&self.device, &[bytes], &vec![0xffu8; bytes]).unwrap(),
        };
        // SAFETY: reading the outputs waits for the default stream, and all tensors outlive that.
        let launched = unsafe { op.launch(&self.device, &views, &workspace.view_mut(), std::ptr::null_mut()) };
        launched.unwrap_or_else(|error| panic!("{error}\n{plan}"));
        outputs.iter().map(Placed::read).collect()
    }
}
