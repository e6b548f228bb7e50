//! The ops' parameters as data, from which the command makes its flags and Python its schemas, and the way in which Python
//! and candle launch them. It is no part of the interface.

pub use crate::framework::{Framework, launch_in};
use crate::{DType, Error, Result, StatePool, View, ViewMut};

/// What a parameter holds. Each kind takes the [`Value`] of the same name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A tensor that the op reads.
    Tensor,
    /// A tensor that the op updates in place.
    Updated,
    /// A bool.
    Flag,
    /// A real number.
    Number,
    /// A whole number that is not negative.
    Count,
    /// Any text.
    Text,
    /// One of these names, as [`Value::Text`].
    Choice(&'static [&'static str]),
    /// A float type.
    Type,
}

/// An argument of some [`Kind`].
#[allow(missing_docs)]
pub enum Value<'a> {
    Tensor(View<'a>),
    Updated(ViewMut<'a>),
    Flag(bool),
    Number(f64),
    Count(i64),
    Text(String),
    Type(DType),
}

/// The arguments that were given, each under its parameter's name.
pub type Values<'a> = Vec<(&'static str, Value<'a>)>;

/// One parameter of an op or a layer.
#[derive(Clone, Copy, Debug)]
pub struct Parameter {
    /// Its name in Python and in files.
    pub name: &'static str,
    /// What it means.
    pub doc: &'static str,
    /// What it holds.
    pub kind: Kind,
    /// Whether it may be None.
    pub is_nullable: bool,
    /// If it may be left out, its default as text, where it has one.
    pub default: Option<fn() -> Option<String>>,
    /// The tensors that the op updates in place, and otherwise only reads, if this parameter is given.
    pub makes_updated: &'static [&'static str],
}

impl Parameter {
    pub(crate) const fn of<'a, F: Field<'a>>(
        field: &'static str,
        doc: &'static str,
        default: Option<fn() -> Option<String>>,
    ) -> Self {
        let name = if let Some(name) = F::NAME { name } else { field };
        let doc = doc.trim_ascii_start();
        Self { name, doc, kind: F::KIND, is_nullable: F::IS_NULLABLE, default, makes_updated: F::MAKES_UPDATED }
    }

    /// Whether the op updates this tensor, in a call that has those of `all` its parameters for which `is_given`.
    pub fn is_updated(&self, all: &[Self], is_given: impl Fn(&str) -> bool) -> bool {
        self.kind == Kind::Updated
            || all.iter().any(|other| other.makes_updated.contains(&self.name) && is_given(other.name))
    }
}

/// A struct of arguments or options that can be built by name.
pub trait Declared<'a>: Sized {
    /// Its parameters in order, the required ones first.
    const PARAMETERS: &'static [Parameter];

    /// Builds it, with defaults for what is not among the `values`.
    fn from_values(values: Values<'a>) -> Result<Self>;
}

/// The type of a field of such a struct.
pub(crate) trait Field<'a>: Sized {
    const KIND: Kind;
    const IS_NULLABLE: bool = false;
    /// The parameter's name, if it is not the field's.
    const NAME: Option<&'static str> = None;
    const MAKES_UPDATED: &'static [&'static str] = &[];

    /// Takes the argument called `name` out of the `values`, if it is there.
    fn take(name: &str, values: &mut Values<'a>) -> Result<Option<Self>>;

    /// The value as a flag would give it.
    fn text(&self) -> Option<String> {
        None
    }

    /// The tensor that the op reads through the field called `name`, with the name that users know it by.
    fn read(&self, _name: &'static str) -> Option<(&'static str, &View<'a>)> {
        None
    }
}

/// Removes the value called `$name`, if it is of this `$kind`.
macro_rules! take {
    ($name:expr, $values:expr, $kind:ident) => {{
        let found = $values.iter().position(|(name, value)| *name == $name && matches!(value, Value::$kind(_)));
        found.and_then(
            |index| if let (_, Value::$kind(value)) = $values.swap_remove(index) { Some(value) } else { None },
        )
    }};
}

macro_rules! plain_fields {
    ($($type:ty: $kind:ident),*) => {$(
        impl<'a> Field<'a> for $type {
            const KIND: Kind = Kind::$kind;

            fn take(name: &str, values: &mut Values<'a>) -> Result<Option<Self>> {
                Ok(take!(name, values, $kind))
            }

            fn text(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )*};
}

plain_fields!(bool: Flag, f64: Number, String: Text, DType: Type);

impl<'a> Field<'a> for usize {
    const KIND: Kind = Kind::Count;

    fn take(name: &str, values: &mut Values<'a>) -> Result<Option<Self>> {
        let refusal = |count| Error::value(name, format!("is {count}, but must be at least 1"));
        take!(name, values, Count).map(|count| count.try_into().map_err(|_| refusal(count))).transpose()
    }

    fn text(&self) -> Option<String> {
        Some(self.to_string())
    }
}

impl<'a> Field<'a> for View<'a> {
    const KIND: Kind = Kind::Tensor;

    fn take(name: &str, values: &mut Values<'a>) -> Result<Option<Self>> {
        Ok(take!(name, values, Tensor))
    }

    fn read(&self, name: &'static str) -> Option<(&'static str, &View<'a>)> {
        Some((name, self))
    }
}

impl<'a> Field<'a> for ViewMut<'a> {
    const KIND: Kind = Kind::Updated;

    fn take(name: &str, values: &mut Values<'a>) -> Result<Option<Self>> {
        Ok(take!(name, values, Updated))
    }
}

/// Outside Rust, giving `state_indices` is what makes `initial_state` a pool.
impl<'a> Field<'a> for StatePool<'a> {
    const KIND: Kind = Kind::Tensor;
    const NAME: Option<&'static str> = Some("state_indices");
    const MAKES_UPDATED: &'static [&'static str] = &["initial_state"];

    fn take(_: &str, values: &mut Values<'a>) -> Result<Option<Self>> {
        let Some(indices) = take!("state_indices", values, Tensor) else { return Ok(None) };
        let states = take!("initial_state", values, Updated);
        Ok(Some(Self::new(states.ok_or_else(|| Error::missing("initial_state", "state_indices needs it"))?, indices)))
    }

    fn read(&self, _: &'static str) -> Option<(&'static str, &View<'a>)> {
        Some(("state_indices", &self.state_indices))
    }
}

impl<'a, F: Field<'a>> Field<'a> for Option<F> {
    const KIND: Kind = F::KIND;
    const IS_NULLABLE: bool = true;
    const NAME: Option<&'static str> = F::NAME;
    const MAKES_UPDATED: &'static [&'static str] = F::MAKES_UPDATED;

    fn take(name: &str, values: &mut Values<'a>) -> Result<Option<Self>> {
        Ok(F::take(name, values)?.map(Some))
    }

    fn read(&self, name: &'static str) -> Option<(&'static str, &View<'a>)> {
        self.as_ref()?.read(name)
    }
}
