"""Which addresses a remote caller may have the server connect to."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

NAT64 = ip_network("64:ff9b::/96")
UNICAST = ip_network("2000::/3")
# Older Pythons call most of this block global.
PROTOCOLS = ip_network("192.0.0.0/24")


def is_public(text: str) -> bool:
    """Whether an IP address is public. Non-standard forms are not: "0177.1" may mean loopback."""
    try:
        address = ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in NAT64 else None
        inner = address.ipv4_mapped or address.sixtofour or translated
        if inner is None:
            return address in UNICAST and address.is_global
        address = inner
    return address.is_global and not address.is_multicast and address not in PROTOCOLS
