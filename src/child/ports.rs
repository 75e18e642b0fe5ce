//! Reserves ten consecutive free ports for each slot.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener},
};

use crate::model::{Error, Result};

const PORT_COUNT: u16 = 10;
/// Below the ephemeral port range.
const PORT_SEARCH_RANGE: std::ops::Range<u16> = 20_000..32_000;

#[derive(Debug)]
pub(crate) struct PortRange {
    first_port: u16,
    /// Listens on the port after the range. That excludes every other gbfleet process, and ends when this one dies.
    _lock: TcpListener,
}

impl PortRange {
    /// Keeps `previous` unless one of its ports is in use.
    pub fn reserve_ports(previous: Option<Self>) -> Result<Self> {
        let lock_range = |first_port: u16| {
            Some(Self { first_port, _lock: TcpListener::bind((Ipv4Addr::LOCALHOST, first_port + PORT_COUNT)).ok()? })
        };
        let mut ranges = previous.into_iter().chain(PORT_SEARCH_RANGE.step_by(20).filter_map(lock_range));
        ranges.find(Self::is_free).ok_or_else(|| {
            Error::internal(format_args!("no {PORT_COUNT} consecutive ports are free in {PORT_SEARCH_RANGE:?}"))
        })
    }

    pub fn first_port(&self) -> u16 {
        self.first_port
    }

    fn is_free(&self) -> bool {
        let addresses: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let is_in_use = |port: u16, address: IpAddr| {
            TcpListener::bind((address, port)).is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
        };
        !(self.first_port..self.first_port + PORT_COUNT).any(|port| addresses.iter().any(|&it| is_in_use(port, it)))
    }
}
