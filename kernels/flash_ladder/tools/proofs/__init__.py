"""Static proofs about the kernels' PTX, by SentryWard. They need the DSL, and no GPU."""
