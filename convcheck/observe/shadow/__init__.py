"""The shadow step: a few steps of a run in which every low-precision operator is also computed in fp32.

It finds the source line at which a program loses precision, and measures how much the number format adds to the loss.
Start with `step.py`, which explains how it works and names the other files.
"""
