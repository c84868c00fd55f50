"""Architectures: their names, and how much shared memory they give a CTA."""

Capability = tuple[int, int]

_SHARED_KB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227, (11, 0): 227}


def arch_of(capability: Capability) -> str:
    """The compiler's name for a card. From Hopper on, the `a` unlocks its own instructions."""
    major, minor = capability
    return f"sm_{major}{minor}" + ("a" if major >= 9 else "")


def capability_of(arch: str) -> Capability:
    digits = arch.strip().lower().removeprefix("sm").strip("_").removesuffix("a").replace(".", "")
    if not digits.isdigit() or len(digits) < 2:
        raise ValueError(f"unknown architecture {arch!r}: write it like sm_90a")
    return divmod(int(digits), 10)


def has_tma(arch: str) -> bool:
    return capability_of(arch) >= (9, 0)


def shared_limit(arch: str) -> int:
    """The most bytes that one CTA may ask for. Cards that are not for data centres have 99 KB."""
    return 1024 * _SHARED_KB.get(capability_of(arch), 99)
