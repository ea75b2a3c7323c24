//! The listening socket, and the files that its connections take.

use std::io;

use tokio::net::{TcpListener, TcpSocket, lookup_host};

/// Connections that the system holds until they are accepted. Past it, a client tries again only after a second.
const BACKLOG: u32 = 4096;
const MAX_CONNECTIONS: usize = 16_384;

/// Listens on the first of the host's addresses that it can.
pub async fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let mut listener = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in lookup_host((host, port)).await? {
        listener = listener.or_else(|_| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            // On Windows this would let another program take the port.
            socket.set_reuseaddr(cfg!(unix))?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        });
    }
    listener
}

/// Raises the process's limit of open files as far as is needed and allowed. Gives the connections that fit in it.
#[cfg(unix)]
pub fn max_connections() -> usize {
    /// For the model's files, its device's driver and the kernel cache.
    const OTHER_FILES: libc::rlim_t = 128;
    const WANTED: libc::rlim_t = MAX_CONNECTIONS as libc::rlim_t + OTHER_FILES;

    let mut limit = libc::rlimit { rlim_cur: 256, rlim_max: 256 };
    // SAFETY: each call is given a valid `rlimit`, and one that fails changes nothing.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit);
        let raised = libc::rlimit { rlim_cur: limit.rlim_cur.max(WANTED).min(limit.rlim_max), ..limit };
        if libc::setrlimit(libc::RLIMIT_NOFILE, &raw const raised) == 0 {
            limit = raised;
        }
    }
    let files = limit.rlim_cur.min(WANTED);
    (files - OTHER_FILES.min(files / 2)) as usize
}

/// Windows sets no limit that matters.
#[cfg(windows)]
pub fn max_connections() -> usize {
    MAX_CONNECTIONS
}
