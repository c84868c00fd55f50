"""The GPU's instructions, each behind a small function. Nothing here knows of attention."""
