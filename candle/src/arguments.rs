//! A call's arguments by name, which the library turns into the op's struct.

use candle_core::{Result, Tensor};
use ferrokern::bindings::{Parameter, Value, Values};
use ferrokern::{GateSpace, Per, Precision, Rule, StateLayout};

use crate::launch::{Input, Launcher, Output, with_views};
use crate::memory::our_type;

#[derive(Clone, Debug)]
pub enum Argument {
    Tensor(Tensor),
    Flag(bool),
    Number(f64),
    Count(usize),
    Choice(String),
    Type(candle_core::DType),
}

macro_rules! conversions {
    ($($type:ty: |$value:ident| $argument:expr;)*) => {$(
        impl From<$type> for Argument {
            fn from($value: $type) -> Self {
                $argument
            }
        }
    )*};
}

conversions! {
    &Tensor: |tensor| Self::Tensor(tensor.clone());
    bool: |flag| Self::Flag(flag);
    f64: |number| Self::Number(number);
    usize: |count| Self::Count(count);
    candle_core::DType: |dtype| Self::Type(dtype);
    GateSpace: |choice| Self::Choice(choice.to_string());
    Per: |choice| Self::Choice(choice.to_string());
    Precision: |choice| Self::Choice(choice.to_string());
    Rule: |choice| Self::Choice(choice.to_string());
    StateLayout: |choice| Self::Choice(choice.to_string());
}

/// The first is a tensor, on whose device the op runs.
#[derive(Clone, Debug, Default)]
pub struct Arguments(Vec<(&'static str, Argument)>);

impl Arguments {
    pub fn with(mut self, name: &'static str, argument: impl Into<Argument>) -> Self {
        self.0.retain(|(earlier, _)| *earlier != name);
        self.0.push((name, argument.into()));
        self
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        self.0.iter().filter_map(
            |(name, argument)| if let Argument::Tensor(tensor) = argument { Some((*name, tensor)) } else { None },
        )
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors().find(|(own, _)| *own == name).map(|(_, tensor)| tensor)
    }

    /// Has `launch` start an op with these `parameters`. Arguments that are not among those are left out.
    pub fn run(
        &self,
        parameters: &[Parameter],
        launch: impl for<'v> FnOnce(Values<'v>, Launcher<'v>) -> Result<Vec<Output>>,
    ) -> Result<Vec<Output>> {
        let parameter = |name: &str| parameters.iter().find(|parameter| parameter.name == name);
        let (names, inputs): (Vec<_>, Vec<_>) = self
            .tensors()
            .filter_map(|(name, tensor)| {
                let is_updated = parameter(name)?.is_updated(parameters, |other| self.tensor(other).is_some());
                Some((name, Input { name, tensor, is_updated }))
            })
            .unzip();
        with_views(inputs[0].tensor.device(), &inputs, |views, launcher| {
            let mut values = Vec::from_iter(names.into_iter().zip(views));
            for &(name, ref argument) in &self.0 {
                let value = match *argument {
                    Argument::Tensor(_) => continue,
                    Argument::Flag(flag) => Value::Flag(flag),
                    Argument::Number(number) => Value::Number(number),
                    Argument::Count(count) => Value::Count(count.try_into().unwrap_or(i64::MAX)),
                    Argument::Choice(ref choice) => Value::Text(choice.clone()),
                    Argument::Type(dtype) => Value::Type(our_type(name, dtype)?),
                };
                values.push((name, value));
            }
            launch(values, launcher)
        })
    }
}

/// Starts the library's op `$op` on some [`Arguments`].
macro_rules! launch {
    ($op:ident, $arguments:expr) => {{
        use ferrokern::bindings::Declared;
        $arguments.run(ferrokern::$op::PARAMETERS, |values, launcher| {
            launcher.launch(&ferrokern::$op::from_values(values).map_err(candle_core::Error::wrap)?)
        })
    }};
}
pub(crate) use launch;
