//! Chromium and its kin read no PEM bundle and no variable, only an NSS database in the home directory.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rusqlite::types::Value;
use rusqlite::{Connection, MAIN_DB, params_from_iter};
use rustls::pki_types::CertificateDer;
use webpki::EndEntityCert;

use crate::CertError;

/// Relative to the home directory. NSS makes the two files that go beside it.
pub(crate) const DATABASE: &str = ".pki/nssdb/cert9.db";

// A row is a PKCS #11 object, and each column is named after the number of an attribute.
const CLASS: &str = "a0";
const IS_TOKEN: &str = "a1";
const IS_PRIVATE: &str = "a2";
const LABEL: &str = "a3";
const VALUE: &str = "a11";
const CERTIFICATE_TYPE: &str = "a80";
const ISSUER: &str = "a81";
const SERIAL_NUMBER: &str = "a82";
const SUBJECT: &str = "a101";
const KEY_ID: &str = "a102";
const IS_MODIFIABLE: &str = "a170";
const TRUST_SERVERS: &str = "ace536358";
const TRUST_CLIENTS: &str = "ace536359";
const TRUST_CODE: &str = "ace53635a";
const TRUST_EMAIL: &str = "ace53635b";
const TRUST_STEP_UP: &str = "ace536360";
const CERTIFICATE_SHA1: &str = "ace5363b4";
const COLUMNS: [&str; 17] = [
    CLASS,
    IS_TOKEN,
    IS_PRIVATE,
    LABEL,
    VALUE,
    CERTIFICATE_TYPE,
    ISSUER,
    SERIAL_NUMBER,
    SUBJECT,
    KEY_ID,
    IS_MODIFIABLE,
    TRUST_SERVERS,
    TRUST_CLIENTS,
    TRUST_CODE,
    TRUST_EMAIL,
    TRUST_STEP_UP,
    CERTIFICATE_SHA1,
];

const CLASS_CERTIFICATE: [u8; 4] = 1_u32.to_be_bytes();
const CLASS_TRUST: [u8; 4] = 0xce53_4353_u32.to_be_bytes();
const X509: [u8; 4] = 0_u32.to_be_bytes();
const TRUSTED_AUTHORITY: [u8; 4] = 0xce53_4352_u32.to_be_bytes();
const NOT_AN_ANCHOR: [u8; 4] = 0xce53_4353_u32.to_be_bytes();

/// A database that trusts these roots to identify servers, beside the browser's own.
pub(crate) fn database<'a>(
    roots: impl Iterator<Item = &'a CertificateDer<'a>>,
) -> Result<Vec<u8>, CertError> {
    let mut database = Connection::open_in_memory()?;
    database
        .execute_batch(&format!("CREATE TABLE nssPublic (id INTEGER PRIMARY KEY, {})", COLUMNS.join(", ")))?;
    for (number, root) in roots.enumerate() {
        let Ok(parsed) = EndEntityCert::try_from(root) else { continue };
        let (issuer, subject) = (der(SEQUENCE, parsed.issuer()), der(SEQUENCE, parsed.subject()));
        let (serial, label) = (der(INTEGER, parsed.serial()), format!("cellgate {number}"));
        let sha1 = digest(&SHA1_FOR_LEGACY_USE_ONLY, root);
        let both: [(&str, &[u8]); 6] = [
            (IS_TOKEN, &[1]),
            (IS_PRIVATE, &[0]),
            (IS_MODIFIABLE, &[1]),
            (LABEL, label.as_bytes()),
            (ISSUER, &issuer),
            (SERIAL_NUMBER, &serial),
        ];
        let certificate: [(&str, &[u8]); 5] = [
            (CLASS, &CLASS_CERTIFICATE),
            (CERTIFICATE_TYPE, &X509),
            (VALUE, root),
            (SUBJECT, &subject),
            (KEY_ID, sha1.as_ref()),
        ];
        let trust: [(&str, &[u8]); 7] = [
            (CLASS, &CLASS_TRUST),
            (CERTIFICATE_SHA1, sha1.as_ref()),
            (TRUST_SERVERS, &TRUSTED_AUTHORITY),
            (TRUST_CLIENTS, &NOT_AN_ANCHOR),
            (TRUST_CODE, &NOT_AN_ANCHOR),
            (TRUST_EMAIL, &NOT_AN_ANCHOR),
            (TRUST_STEP_UP, &[0]),
        ];
        insert(&database, both.iter().chain(&certificate))?;
        insert(&database, both.iter().chain(&trust))?;
    }
    Ok(database.serialize(MAIN_DB)?.to_vec())
}

fn insert<'a>(
    database: &Connection,
    attributes: impl Iterator<Item = &'a (&'a str, &'a [u8])>,
) -> rusqlite::Result<usize> {
    let (columns, values): (Vec<&str>, Vec<Value>) =
        attributes.map(|&(column, value)| (column, value.to_vec().into())).unzip();
    let statement = format!(
        "INSERT INTO nssPublic ({}) VALUES ({})",
        columns.join(", "),
        vec!["?"; columns.len()].join(", ")
    );
    database.execute(&statement, params_from_iter(values))
}

const INTEGER: yasna::Tag = yasna::tags::TAG_INTEGER;
const SEQUENCE: yasna::Tag = yasna::tags::TAG_SEQUENCE;

/// webpki gives a field's content, and NSS wants it with its tag and length.
fn der(tag: yasna::Tag, content: &[u8]) -> Vec<u8> {
    let form = if tag == SEQUENCE { yasna::PCBit::Constructed } else { yasna::PCBit::Primitive };
    let value = yasna::models::TaggedDerValue::from_tag_pc_and_bytes(tag, form, content.to_vec());
    yasna::construct_der(|writer| writer.write_tagged_der(&value))
}
