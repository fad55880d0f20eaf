//! What other processes hold, for tests that search it for a secret.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The processes below one, each parent before its children.
pub fn descendants(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let children: String =
        threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("children")).unwrap()).collect();
    let children = children.split_whitespace().map(|child| child.parse().unwrap());
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

/// All of a process's memory that it could have put a secret in.
pub fn writable_memory(pid: u32) -> Vec<u8> {
    let process = Path::new("/proc").join(pid.to_string());
    let (maps, memory) =
        (fs::read_to_string(process.join("maps")).unwrap(), fs::File::open(process.join("mem")).unwrap());
    let regions = maps.lines().filter(|line| line.contains(" rw")).map(|line| {
        let mut bounds = line.split(['-', ' ']).map(|bound| u64::from_str_radix(bound, 16).unwrap());
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        let mut region = vec![0; (end - start).try_into().unwrap()];
        memory.read_exact_at(&mut region, start).unwrap();
        region
    });
    regions.collect::<Vec<_>>().concat()
}
