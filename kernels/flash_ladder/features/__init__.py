"""The options that top stages take, each as an object that the stage's loop asks.

A kernel that is compiled without an option contains none of its code.
"""
