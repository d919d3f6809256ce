"""Carries out the plan of one run. `runner.py` has the order in which that goes."""
