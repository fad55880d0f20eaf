//! What other processes hold, for tests that search it for a secret.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io};

/// The processes below one, each parent before its children.
pub fn descendants(pid: u32) -> Vec<u32> {
    // A process or a thread that ends meanwhile has none.
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    let children = children.split_whitespace().map(|child| child.parse().unwrap());
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

/// All of a process's memory that it could have put a secret in.
pub fn writable_memory(pid: u32) -> Vec<u8> {
    // It may unmap a region meanwhile. Starting again leaves none out.
    (0..20).find_map(|_| snapshot(pid).ok()).unwrap_or_else(|| snapshot(pid).unwrap())
}

fn snapshot(pid: u32) -> io::Result<Vec<u8>> {
    let process = Path::new("/proc").join(pid.to_string());
    let (maps, memory) = (fs::read_to_string(process.join("maps"))?, fs::File::open(process.join("mem"))?);
    let regions = maps.lines().filter(|line| line.contains(" rw")).map(|line| {
        let mut bounds = line.split(['-', ' ']).map(|bound| u64::from_str_radix(bound, 16).unwrap());
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        let mut region = vec![0; (end - start).try_into().unwrap()];
        memory.read_exact_at(&mut region, start).map(|()| region)
    });
    Ok(regions.collect::<io::Result<Vec<_>>>()?.concat())
}
