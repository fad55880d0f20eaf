//! Records in other people's formats.

mod csv;
mod following;
mod ocsf;
mod otlp;

pub use self::csv::write_csv;
pub use self::following::{Export, ExportFormat, ExportPlace};
pub use self::ocsf::write_ocsf;
pub use self::otlp::{OtlpEncoding, OtlpRecord};
