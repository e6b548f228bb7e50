//! Floats to int8 codes. The op is defined in f32, so that every device gives the same codes.

use ndarray::{ArrayD, ArrayView, Axis, Dimension};

/// The largest magnitude among `values` and those before them, whose own is `earlier`. A NaN wins.
pub fn amax<D: Dimension>(earlier: f64, values: ArrayView<f64, D>) -> f64 {
    values.fold(earlier, |amax, x| if x.is_nan() || x.abs() > amax { x.abs() } else { amax })
}

/// The scale that values with this `amax` share.
pub fn scale(amax: f64) -> f64 {
    let floored = if amax.is_nan() { f32::NAN } else { (amax as f32).max(1e-4) };
    (floored / 127.0).into()
}

/// `x − offset`, rounded to f32.
pub fn centred(mut x: ArrayD<f64>, offset: ArrayD<f64>) -> ArrayD<f64> {
    x.zip_mut_with(&offset, |x, &offset| *x = (*x as f32 - offset as f32).into());
    x
}

/// The codes of `x`. `scale` broadcasts to its shape without the last dimension.
pub fn codes(mut x: ArrayD<f64>, scale: ArrayD<f64>) -> ArrayD<f64> {
    let last = Axis(scale.ndim());
    x.zip_mut_with(&scale.insert_axis(last), |x, &scale| {
        // The cast turns NaN into 0.
        *x = ((*x as f32 / scale as f32).round_ties_even() as i8).max(-127).into();
    });
    x
}

#[test]
fn ties_go_to_even_and_nan_to_zero() {
    use ndarray::array;
    assert_eq!(scale(amax(0.0, array![3.0, -254.0].view())), 2.0);
    assert!(scale(amax(0.0, array![f64::NAN, 1.0].view())).is_nan());
    let codes = codes(array![[1.0, 3.0, -900.0, f64::NAN]].into_dyn(), array![2.0].into_dyn());
    assert_eq!(codes, array![[0.0, 2.0, -127.0, 0.0]].into_dyn());
}
