"""The parts of `flash-ladder report`: its file, its child processes and its race."""
