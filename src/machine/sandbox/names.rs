//! A name server inside the sandbox that gives every name one address. The name itself reaches the proxy in the request.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};

pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
/// From the range that is set aside for tests of networks.
pub const EVERY_HOST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

const HEADER: usize = 12;

/// It answers for as long as the process lives.
pub fn serve() -> io::Result<()> {
    let socket = UdpSocket::bind((NAME_SERVER, 53))?;
    std::thread::spawn(move || {
        let mut query = [0; 1500];
        loop {
            if let Ok((length, client)) = socket.recv_from(&mut query)
                && let Some(reply) = answer(&query[..length])
            {
                socket.send_to(&reply, client).ok();
            }
        }
    });
    Ok(())
}

/// A question for anything but an IPv4 address gets an answer with no records.
pub fn answer(query: &[u8]) -> Option<Vec<u8>> {
    let mut end = HEADER;
    while let length @ 1.. = *query.get(end)? {
        end += 1 + usize::from(length);
    }
    // The name ends in a zero, and has its type and class after it.
    let question = query.get(HEADER..end + 5)?;
    let wants_address = question.ends_with(&[0, 1, 0, 1]);
    let flags_and_counts = [0x85, 0x80, 0, 1, 0, u8::from(wants_address), 0, 0, 0, 0];
    let mut reply = [&query[..2], &flags_and_counts, question].concat();
    if wants_address {
        // The name of the question, its type and class, a life of a minute, and four bytes.
        reply.extend([0xC0, HEADER as u8, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]);
        reply.extend(EVERY_HOST.octets());
    }
    Some(reply)
}
