//! Records in other people's formats.

mod csv;
mod ocsf;
mod otlp;

pub use self::csv::write_csv;
pub use self::ocsf::write_ocsf;
pub use self::otlp::{OtlpEncoding, OtlpRecord};
