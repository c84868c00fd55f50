"""The device code of plain attention, which every family shares: masks, softmax, scheduling."""
