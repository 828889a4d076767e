//! IPVS services, from `/proc/net/ip_vs`. Unlike a netlink request, reading it loads no module.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
};

use tracer_model::{
    net::{Endpoint, Proto},
    record::{RealServer, VirtualService},
};

pub fn virtual_services() -> Vec<VirtualService> {
    parse(&fs::read_to_string("/proc/thread-self/net/ip_vs").unwrap_or_default())
}

fn parse(text: &str) -> Vec<VirtualService> {
    let mut services: Vec<VirtualService> = Vec::new();
    // None under a heading and under a service that goes by firewall mark.
    let mut proto = None;
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["->", address, _, weight, ..] => {
                if let (Some(proto), Some(service), Ok(weight)) =
                    (proto, services.last_mut(), weight.parse())
                {
                    service.servers.extend(
                        endpoint(address, proto).map(|address| RealServer { address, weight }),
                    );
                }
            }
            [name, address, scheduler, ..] => {
                let address = name.parse().ok().and_then(|proto| endpoint(address, proto));
                proto = address.map(|address| address.proto);
                let scheduler = scheduler.to_owned();
                services.extend(address.map(|address| VirtualService {
                    address,
                    scheduler,
                    servers: Vec::new(),
                }));
            }
            _ => proto = None,
        }
    }
    services
}

fn endpoint(text: &str, proto: Proto) -> Option<Endpoint> {
    let (address, port) = text.rsplit_once(':')?;
    let address = match address.strip_prefix('[') {
        Some(address) => address.strip_suffix(']')?.parse().ok()?,
        None => IpAddr::from(Ipv4Addr::from_bits(u32::from_str_radix(address, 16).ok()?)),
    };
    Some(Endpoint::new(address, u16::from_str_radix(port, 16).ok()?, proto))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_families_and_passes_over_marks() {
        let services = parse(
            "IP Virtual Server version 1.2.1 (size=4096)\n\
             Prot LocalAddress:Port Scheduler Flags\n\
             \x20 -> RemoteAddress:Port Forward Weight ActiveConn InActConn\n\
             TCP  C0000201:0050 rr  \n\
             \x20 -> C6336407:1F90      Masq    1      0          0\n\
             FWM  00000001 wlc\n\
             \x20 -> C6336408:1F90      Masq    1      0          0\n\
             UDP  [2001:0db8:0000:0000:0000:0000:0000:0001]:0035 sh\n",
        );
        let shown: Vec<_> = services
            .iter()
            .map(|s| (s.address.to_string(), &*s.scheduler, s.servers.len()))
            .collect();
        assert_eq!(
            shown,
            [("192.0.2.1:80".to_owned(), "rr", 1), ("[2001:db8::1]:53".to_owned(), "sh", 0)]
        );
        assert_eq!(services[0].servers[0].address.to_string(), "198.51.100.7:8080");
    }
}
