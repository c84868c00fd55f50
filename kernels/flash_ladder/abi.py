"""What the host and the kernels must agree on. It imports neither torch nor the DSL."""

REPORTED_TABLES = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seqused_q",
    "seqused_k",
    "page_table",
    "cache_seqlens",
    "cache_batch_idx",
    "cu_seqlens_k_new",
    "block_mask",
    "score_mod",
    "mask_mod",
)
"""Where a kernel can find a bad entry. The error log has a slot of 64 bits for each, in this order.

A slot holds 0, or the entry in its low half and one more than its place in the high half.
"""

REJECTED = -0x7BAD_7BAD
"""In place of a sequence's length: an earlier kernel found a bad entry for it, and has said so."""
