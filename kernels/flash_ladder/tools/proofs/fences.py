"""Check the places of the fences in a kernel's PTX, since the verifier does not model them.

A kernel becomes a string with a letter for each instruction that matters, in the order in which the
PTX lists them, and each rule is a pattern that a mistake matches. This reads the text and not the
control flow, so it catches a fence that is missing or misplaced, and proves nothing.
"""

import re

LETTERS = {
    r"tcgen05\.fence::after_thread_sync": "(",
    r"tcgen05\.fence::before_thread_sync": ")",
    r"tcgen05\.mma": "M",
    r"tcgen05\.ld\.": "L",
    r"tcgen05\.st\.": "S",
    r"tcgen05\.wait::ld": "l",
    r"tcgen05\.wait::st": "s",
    r"tcgen05\.dealloc": "D",
    r"stmatrix": "W",
    r"st\.shared": "w",
    r"ldmatrix": "r",
    r"fence\.proxy\.async\.global": "G",
    r"fence\.proxy\.async": "P",
    r"cp\.async\.bulk\.global": "B",  # TMA reads shared memory, and so it does in the next two
    r"cp\.reduce\.async|cp\.async\.bulk\.tensor\.\dd\.global": "T",
    r"cp\.async\.bulk\.shared::cluster\.shared::cta": "C",
    r"cp\.async\.bulk\.wait_group\.read": "R",
    r"cp\.async\.bulk\.wait_group": "Z",
    r"ld\.acquire": "A",
    r"st\.release": "E",
    r"mbarrier\.init": "i",
    r"fence\.mbarrier_init": "I",
    r"mbarrier\.arrive": "a",
    r"mbarrier\.complete_tx": "c",  # a warp has filled a slot in TMA's place
    r"mbarrier\.try_wait|bar(?:rier)?\.sync": "|",
}

UNFENCED_STMATRIX = r"W[^P]*[a|TC]"
_FENCED_TMEM = r"\(M+|\(L+l\)|\(S+s\)|\(D"
_SM100_MISTAKES = {
    UNFENCED_STMATRIX: "no proxy fence follows an stmatrix",
    r"w[^P]*[TB]": "no proxy fence lies between a store and TMA's read of it",
    r"^[^G]*B": "no proxy fence lies between a semaphore and TMA's use of global memory",
    r"[^A]G": "that fence follows no wait for a semaphore",
    r"B[^Z]*E": "a semaphore is posted before TMA's writes have landed",
    r"[TB][^R]*$": "the CTA can exit while TMA reads its shared memory",
    r"i[^iI]*$": "no fence shows the new barriers to TMA",
}


def as_letters(ptx: str) -> str:
    letters = list(LETTERS.values())
    found = re.finditer("|".join(f"({pattern})" for pattern in LETTERS), ptx)
    return "".join(letters[match.lastindex - 1] for match in found if match.lastindex)


def sm100_faults(ptx: str) -> list[str]:
    """What is wrong with the fences of an SM100 stage."""
    letters = as_letters(ptx)
    found = [words for mistake, words in _SM100_MISTAKES.items() if re.search(mistake, letters)]
    if set(re.sub(_FENCED_TMEM, "", letters)) & set("()MLSlsD"):
        found.append("an access to TMEM is not fenced from the barriers round it")
    return found
