"""What is saved: the records, and the folders of runs and comparisons.

One rule holds throughout: we replace or remove only files that we wrote.
"""
