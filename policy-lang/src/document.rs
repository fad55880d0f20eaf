//! Other programs' settings files, in JSON or TOML, as one kind of tree. Places in it are JSON pointers.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde_json::{Map, Value};

const MAX_MIB: u64 = 64;

/// Reads the file at `path`. No error quotes its text, which may hold a credential.
pub fn read(path: &Path) -> io::Result<Value> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    read_from(File::open(path)?, path)
}

/// `name` gives the syntax: TOML by its extension, and otherwise JSON, with or without comments.
pub fn read_from(file: impl Read, name: &Path) -> io::Result<Value> {
    let text = io::read_to_string(file.take((MAX_MIB << 20) + 1))?;
    if text.len() as u64 > MAX_MIB << 20 {
        return Err(io::Error::other(format!("it is larger than {MAX_MIB} MiB")));
    }
    let text = text.trim_start_matches('\u{feff}');
    let (tree, syntax) = match text.trim() {
        "" => return Ok(Map::new().into()),
        _ if is_toml(name) => (toml::from_str(text).ok(), "TOML"),
        _ => (json5::from_str(text).ok(), "JSON"),
    };
    let invalid = || io::Error::new(io::ErrorKind::InvalidData, format!("it is not valid {syntax}"));
    tree.filter(Value::is_object).ok_or_else(invalid)
}

/// The text of a file of this name.
pub fn render(tree: &Value, name: &Path) -> io::Result<String> {
    if is_toml(name) {
        return toml::to_string(tree).map_err(io::Error::other);
    }
    Ok(serde_json::to_string_pretty(tree)? + "\n")
}

/// Puts `value` at `pointer`, with a table in place of whatever else is on the way.
pub fn set(tree: &mut Value, pointer: &str, value: Value) {
    let mut place = tree;
    for key in pointer.split('/').skip(1) {
        if !place.is_object() {
            *place = Map::new().into();
        }
        let Value::Object(table) = place else { return };
        place = table.entry(unescaped(key)).or_insert(Value::Null);
    }
    *place = value;
}

/// Takes away what is at `pointer`.
pub fn remove(tree: &mut Value, pointer: &str) -> Option<Value> {
    let (table, key) = pointer.rsplit_once('/')?;
    tree.pointer_mut(table)?.as_object_mut()?.remove(&unescaped(key))
}

/// `key` as one step of a pointer.
pub fn escaped(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

fn unescaped(step: &str) -> String {
    step.replace("~1", "/").replace("~0", "~")
}

fn is_toml(name: &Path) -> bool {
    name.extension().is_some_and(|extension| extension == "toml")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_is_read_as_people_save_it_and_an_error_does_not_quote_it() {
        for (name, text) in [
            ("a.json", "\u{feff}{\r\n  // why\r\n  \"a/b\": {\"n\": 1790000000000,},\r\n}\r\n"),
            ("a.toml", "\u{feff}# why\r\n[\"a/b\"]\r\nn = 1790000000000\r\n"),
        ] {
            let mut tree = read_from(text.as_bytes(), name.as_ref()).unwrap();
            assert_eq!(remove(&mut tree, "/a~1b/n"), Some(json!(1_790_000_000_000_u64)));
            set(&mut tree, "/a~1b/c/d", true.into());
            let again = read_from(render(&tree, name.as_ref()).unwrap().as_bytes(), name.as_ref());
            assert_eq!(again.unwrap(), json!({"a/b": {"c": {"d": true}}}));
            assert_eq!(read_from(&b" \n"[..], name.as_ref()).unwrap(), json!({}));
            let error = read_from(&b"key s3cret"[..], name.as_ref()).unwrap_err().to_string();
            assert!(error.contains("not valid") && !error.contains("s3cret"), "{error}");
        }
    }
}
